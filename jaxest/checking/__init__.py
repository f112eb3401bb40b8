"""Whether a model fits, and how well it predicts: for fits and posteriors alike."""
