"""Models, data and the objective that joins them."""
