"""The environment of every test, and of every process that one starts. It precedes all imports."""

import os

# A stray s3:// path must not send anything looking for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# Dask's watching of itself, and BLAS's spinning threads, would take a third of two cores.
os.environ |= {
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
