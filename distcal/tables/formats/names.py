"""Names as people type them: in any letter case, and with spaces to spare."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from distcal.errors import InputError
from distcal.tables.formats.text import plain_cell

_TOTAL = re.compile(r"(^|_)(sub-?)?totals?:?$|^totals?[_:(]|^sum:?$")


def folded(name: str) -> str:
    """Normalise a name, so that spellings that differ in case or spacing compare equal."""
    plain = unicodedata.normalize("NFKC", plain_cell(name)).casefold()
    return re.sub(r"[\s_]+", "_", plain.strip())


def as_seen(name: str) -> str:
    """Normalise accents and spaces, so that names that look the same compare equal."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def without_prefix(name: str, prefix: str) -> str | None:
    """Return what follows the prefix, however that is typed, or None if the name lacks it."""
    if name.startswith(prefix):
        return name.removeprefix(prefix)
    name = name.strip()
    start, rest = name[: len(prefix)], name[len(prefix) :]
    return rest if rest and folded(f"{start}.") == folded(f"{prefix}.") else None


def is_total(cell: str) -> bool:
    """Say whether a cell labels a sum: Total, Grand total, Ohio Total or Total (all ages)."""
    return _TOTAL.search(folded(cell)) is not None


def is_plain_total(cell: str) -> bool:
    """Say whether a cell labels a sum and says nothing more. "Total loss" says more."""
    return folded(cell).removesuffix(":") in ("total", "totals", "grand_total", "sum")


class Names:
    """Looks up a table's column names, however they are typed."""

    def __init__(self, table: str, names: Iterable[str]) -> None:
        self._table = table
        self._spellings: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._spellings[folded(name)].append(name)

    def find(self, wanted: str) -> str | None:
        """Return the table's own spelling of a name, or None. An exact match wins."""
        found = self._spellings.get(folded(wanted), [])
        if wanted in found:
            return wanted
        if len(found) > 1:
            raise InputError(
                f"{self._table} has {listed(found)}, and {wanted!r} could be any of them. Spell "
                "it as the table does, or rename one."
            )
        return found[0] if found else None


def find_column(table: str, names: Sequence[str], wanted: str, flag: str) -> str:
    """Return the table's own name for a column that `flag` asks for."""
    found = Names(table, names).find(wanted)
    if found is None:
        raise InputError(f"{table} has no column {wanted!r} for {flag}. {its_columns(names)}")
    return found


def its_columns(names: Sequence[str]) -> str:
    """Say what a table has, in a message about a column that it lacks."""
    return f"It has {listed(names)}.{if_unsplit(names)}"


def if_unsplit(names: Sequence[str]) -> str:
    """A text file with an unusual separator, or one column below a title, has one odd name."""
    hint = " If that single column is several, give --separator. If it is a title, delete it."
    return hint * (len(names) == 1)


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more
