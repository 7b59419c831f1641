"""Checkpoints in other formats, read as arrays."""
