"""Newton's method in a trust region."""
