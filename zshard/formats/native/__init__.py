"""zshard's own format."""
