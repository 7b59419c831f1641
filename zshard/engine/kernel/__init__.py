"""The kernel: C that runs batches of records without the GIL. kernel.h is the place to start."""
