"""The largest inputs that are accepted. Each is far above real use, and quick to check."""

from distcal.errors import InputError

CLASSES = 25_000
STRATA = 1_000_000
LINE_BYTES = 4_000_000
TARGETS_BYTES = 100_000_000  # once unzipped
WORKBOOK_BYTES = 1_000_000_000  # likewise
SHEET_CELLS = 100_000_000  # Empty cells count, as far as the last that is stored in each row.


def require_few_classes(name: str, count: int) -> None:
    if count > CLASSES:
        raise InputError(
            f"{name} has more than the limit of {CLASSES:,} classes. Merge the rarest ones."
        )


def require_few_strata(name: str, count: int) -> None:
    if count > STRATA:
        raise InputError(
            f"{name} has more than the limit of {STRATA:,} strata. Calibrate the table in parts."
        )


def line_too_long(place: str) -> InputError:
    return InputError(
        f"{place} is longer than the limit of {LINE_BYTES // 10**6} MB, or opens a quote that is "
        "never closed. Close the quote, or save the table as Parquet."
    )
