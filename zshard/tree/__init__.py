"""State trees, and the names of their leaves."""
