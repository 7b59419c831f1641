"""Saving and loading a training state."""
