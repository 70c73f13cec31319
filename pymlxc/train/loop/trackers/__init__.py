"""Experiment trackers, which get a copy of a run's figures."""
