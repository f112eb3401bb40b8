"""From data as people have them to the arrays that a model reads."""
