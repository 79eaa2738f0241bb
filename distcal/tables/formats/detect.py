"""What kind of file this is, by its first bytes: a name is easily wrong."""

from typing import Literal

from distcal.errors import InputError
from distcal.storage.paths import Location

Format = Literal["Parquet", "xlsx", "Stata", "SPSS", "text"]

_BY_START: dict[bytes, Format] = {
    b"PAR1": "Parquet",
    b"PK\x03\x04": "xlsx",
    b"<stata_dta>": "Stata",
    b"$FL2": "SPSS",
    b"$FL3": "SPSS",
}
_BY_SUFFIX: dict[str, Format] = {".parquet": "Parquet", ".pq": "Parquet", ".dta": "Stata"}
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as xlsx or CSV",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
}


def format_of(path: Location, name: str) -> Format:
    if path.is_dir():
        return "Parquet"
    with path.open("rb") as file:
        start = file.read(16)
    for mark, what in _UNREAD.items():
        if start.startswith(mark):
            raise InputError(f"{name} is {what}.")
    marked = (found for mark, found in _BY_START.items() if start.startswith(mark))
    return next(marked, _BY_SUFFIX.get(path.suffix.lower(), "text"))
