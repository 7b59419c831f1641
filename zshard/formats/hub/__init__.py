"""Hugging Face folders: their files' names, configs and adapters."""
