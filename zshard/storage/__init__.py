"""Files, objects and atomic commits. Bytes only."""
