"""Array functions. They know nothing of solvers, Dask or files."""
