"""The NumPy executor, which runs read and write records on the calling thread."""
