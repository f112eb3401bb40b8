"""Maximum likelihood, EM and the verdict on their results."""
