"""Names as people type them: in any letter case, and with spaces to spare."""

import re
import unicodedata
from collections.abc import Sequence

from distcal.errors import InputError
from distcal.tables.text import plain_cell


def folded(name: str) -> str:
    """What two spellings of one name have in common."""
    plain = unicodedata.normalize("NFKC", plain_cell(name)).casefold()
    return re.sub(r"[\s_]+", "_", plain.strip())


def find_column(table: str, names: Sequence[str], wanted: str, flag: str) -> str:
    """The table's own name for a column that `flag` asks for. An exact match wins."""
    found = [wanted] if wanted in names else [n for n in names if folded(n) == folded(wanted)]
    if not found:
        raise InputError(f"{table} has no column {wanted!r} for {flag}. It has {listed(names)}.")
    if len(found) > 1:
        raise InputError(
            f"{table} has {listed(found)}, and {flag} {wanted!r} could be any of them. Spell it "
            "as the table does."
        )
    return found[0]


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more
