"""Saving a state from one rank or many."""
