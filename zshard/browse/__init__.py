"""Opening a checkpoint and looking at it."""
