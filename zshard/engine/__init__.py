"""Plans, Dask graphs, block reads and chunk writes."""
