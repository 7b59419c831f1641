"""The stored format, as functions between values and bytes. No I/O."""
