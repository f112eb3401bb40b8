"""How an estimate depends on its rows and its data."""
