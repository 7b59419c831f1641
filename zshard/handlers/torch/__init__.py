"""The torch adapter. Import its modules only once torch is in use."""
