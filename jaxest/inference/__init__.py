"""What starts from a fit."""
