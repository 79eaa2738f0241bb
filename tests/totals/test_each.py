"""Totals that are repeated for each value of some columns equal those crossed by hand."""

import pandas as pd
import pyarrow as pa
import pytest

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner
from distcal.execution.sizing import Limits
from distcal.options import Options
from distcal.tables.formats import caps
from distcal.tables.formats.source import Table, slice_of
from distcal.totals.arguments import TotalsArguments
from distcal.totals.each import Each

ROWS = pa.table(
    {
        "draw": [2, 2, 10, 10, 2],
        "state": ["OH", "WI", "OH", "WI", "MN"],
        "age": ["old", "young", "young", "old", "old"],
        "p_a": [0.5] * 5,
        "p_b": [0.5] * 5,
    }
)
NAMES = ROWS.column_names
PIECES = Partitions(InlineRunner(), [slice_of(ROWS, 0, 2), slice_of(ROWS, 2, 3)])
TABLE = Table("rows", ROWS.schema, PIECES, [2, 3], Limits(3, 3, 1))
SHARES = {"a": 0.3, "b": 0.7}
BY_STATE = {"OH": SHARES, "WI": {"a": 0.6, "b": 0.4}}
BY_AGE = {"old": SHARES, "young": {"a": 0.1, "b": 0.9}}


def totals(targets, by=None, margins=None):
    return TotalsArguments(targets, None, margins).for_classes("rows", NAMES, Options(by=by))


def for_draws(given):
    return dict.fromkeys(["10", "2"], given)


@pytest.mark.parametrize(
    ("given", "crossed"),
    [
        ((SHARES,), (for_draws(SHARES), ["draw"])),
        ((BY_STATE, ["state"]), (for_draws(BY_STATE), ["draw", "state"])),
        ((for_draws(SHARES), ["draw"]), (for_draws(SHARES), ["draw"])),
        (
            (BY_STATE, ["state"], {"age": BY_AGE}),
            (for_draws(BY_STATE), ["draw", "state"], {("draw", "age"): for_draws(BY_AGE)}),
        ),
    ],
)
def test_class_totals_equal_those_crossed_by_hand(given, crossed):
    each, expected = Each.named("rows", NAMES, "Draw"), totals(*crossed)
    found = each.class_totals(declared := each.declared(totals(*given)), TABLE)
    assert declared.by == found.by == expected.by
    assert found.need_raking == expected.need_raking
    assert [m.facts for m in found.margins] == [m.facts for m in expected.margins]


def test_a_column_that_the_totals_name_is_repeated_only_where_it_has_rows():
    given = pd.Series({("MN", "old"): 1, ("OH", "old"): 2, ("OH", "young"): 3})
    margins = TotalsArguments(margins={"age": given})
    margins = margins.for_weights("rows", NAMES, Options(by="state"))
    strata, age = Each(("draw", "state")).margins(margins, TABLE)
    assert strata.keys == [("10", "OH"), ("2", "MN"), ("2", "OH")]
    assert age.by == ("draw", "state", "age")
    assert age.low[:, 0].tolist() == [2, 3, 1, 2, 3]


def test_no_columns_change_nothing_and_too_many_values_are_refused(monkeypatch):
    given = totals(BY_STATE, ["state"])
    assert Each.named("rows", NAMES, None).class_totals(given, TABLE).margins[0] is given.margins[0]
    with pytest.raises(InputError, match="no column 'wave' for --each"):
        Each.named("rows", NAMES, ["wave"])
    monkeypatch.setattr(caps, "STRATA", 3)
    with pytest.raises(InputError, match="repeated for 2 values of 'draw'"):
        Each(("draw",)).class_totals(given, TABLE)
