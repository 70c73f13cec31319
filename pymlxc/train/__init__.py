"""Training: one loop, and the methods that supply its parts."""
