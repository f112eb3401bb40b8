"""The search for the highest maximum, from many starts."""
