"""The one training loop, and the trainer that runs on it."""
