"""Loading a checkpoint into a state."""
