"""Which --weight or --each would make some totals fit a table."""

import re
import shlex
from collections.abc import Sequence

import numpy as np

from distcal.kernels.arrays import Vector
from distcal.tables.formats.source import Piece
from distcal.tables.formats.text import is_text
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns, is_numeric
from distcal.tables.validation.scan import as_matrix
from distcal.totals.margin import Margin, Unit
from distcal.totals.units import Groups

_DRAW_NAME = re.compile(r"^\.?(draw|iter|sample|sim|imp|rep)", re.IGNORECASE)
_WEIGHT_NAME = re.compile(r"weight|wgt|^wt|wt$", re.IGNORECASE)


def weight_hint(checked: Checked, columns: Columns, margin: Margin) -> str:
    """A sentence and a space, or nothing."""
    table, rows, levels = checked.table, checked.scan.rows, len(margin.keys)
    whole = Groups(margin, np.zeros(levels, np.int64), np.ones(1), np.ones(levels, np.bool_))

    def fits(weight: float) -> bool:
        return bool(whole.units(np.array([weight]))[0] == Unit.WEIGHT)

    if columns.weight is not None and fits(rows):
        return f"They fit the {rows:,} rows unweighted: try leaving --weight out. "
    unused = [
        field.name
        for field in table.schema
        if field.name not in columns.inputs and (is_numeric(field.type) or is_text(field.type))
    ]
    copies = round(checked.scan.weight / (np.nansum(margin.totals) or np.inf))
    if copies > 1 and fits(checked.scan.weight / copies):
        for name in filter(_DRAW_NAME.search, unused):
            return f"They fit one in {copies:,} of the rows: try --each {shlex.quote(name)}. "
    sums = dict(zip(unused, table.pieces.sum(_sums, unused).get(), strict=True)) if unused else {}
    matching = [name for name, total in sums.items() if fits(total)]
    for name in matching + [name for name in unused if _WEIGHT_NAME.search(name)]:
        flag = f"--weight {shlex.quote(name)}"
        return f"The unused column {name!r} sums to {sums[name]:,.10g}: try {flag}. "
    return ""


def _sums(piece: Piece, names: Sequence[str]) -> Vector:
    values = as_matrix(piece.read(names), names)
    sums: Vector = np.where(np.isfinite(values), values, 0.0).sum(axis=1)
    return sums
