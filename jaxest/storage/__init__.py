"""Results in files: `save` and `load`, and the pickles of earlier releases."""
