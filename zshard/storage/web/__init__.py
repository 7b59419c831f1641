"""Read-only stores behind HTTP: any web server, and the Hugging Face Hub."""
