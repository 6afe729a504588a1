"""Writing the shards of a build: one task, run on threads, on processes or on Dask."""
