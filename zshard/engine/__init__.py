"""From boxes of arrays to records, from records to Dask graphs, and the executor that runs them."""
