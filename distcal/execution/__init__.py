"""Where chunks live and how columns are brought into order: in one process, or on Dask."""
