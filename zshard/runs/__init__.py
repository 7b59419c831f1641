"""A training run: a folder of checkpoints, one for each step."""
