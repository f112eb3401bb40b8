"""The random effects of a fit, and predictions that use them."""
