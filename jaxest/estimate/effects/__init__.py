"""What a fit with random effects needs beyond any other: a start, and a checked rule."""
