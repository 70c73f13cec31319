"""The one training loop, and the LoRA trainer that runs on it."""
