"""Opening one Parquet file, and knowing a part of distcal's own output."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distcal.errors import InputError
from distcal.storage.paths import Location

SUMMARY_NAME = "_summary.json"


@contextmanager
def opened_parquet(path: Location, **settings: Any) -> Iterator[pq.ParquetFile]:
    try:
        with ExitStack() as stack:
            file = path if isinstance(path, Path) else stack.enter_context(path.open("rb"))
            # Nanoseconds, Arrow's default, wrap around outside the years 1677 to 2262.
            reader = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", **settings)
            yield stack.enter_context(reader)
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # the storage failed, not the format
            raise
        raise InputError(
            f"{path} is not a readable Parquet file ({str(error).strip()}). Write it again, or "
            "move it away if it is not part of the table."
        ) from error


def is_output_part(path: Location) -> bool:
    if not re.fullmatch(r"part-[0-9]+\.parquet", path.name) or not path.is_file():
        return False
    with opened_parquet(path) as reader:
        return any(key.startswith(b"distcal.") for key in reader.metadata.metadata or ())
