"""Whether a run fits in memory, how to make it fit, and what a dry run reports."""
