"""The ways to train: in each, an objective and its settings."""
