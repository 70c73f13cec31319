"""Sampling, decoding, sessions and their snapshots."""
