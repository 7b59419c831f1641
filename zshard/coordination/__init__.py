"""How ranks meet, agree and fail together."""
