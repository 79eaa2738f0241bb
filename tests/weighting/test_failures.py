"""Each failure names its cause, and the bounds that are advised work."""

import re

import pandas as pd
import pytest

import distcal
from distcal.weighting import census, failures
from tests import surveys

SAMPLE = surveys.survey(120, replicates=2)
MARGINS = surveys.margins_of(SAMPLE)
NUMERIC = surveys.margins_of(SAMPLE, numeric=["income"])
IS_OLD = SAMPLE["age"] == "65+"


def refusal(table=SAMPLE, margins=MARGINS, **options):
    with pytest.raises(distcal.InputError) as raised:
        distcal.weights(table, margins, **{"weight": "w"} | options)
    return str(raised.value)


def advised(message):
    return re.findall(r"--bounds ([\d.]+,[\d.]*\d)", message)[1:]


def without(name, column="age", value=None):
    return SAMPLE.assign(**{name: SAMPLE[name].mask(SAMPLE[column] == "65+", value)})


CASES = [
    (SAMPLE[~IS_OLD], MARGINS, {}, r"no rows for levels that have a total: age='65\+'"),
    (
        without("age", value="old"),
        MARGINS,
        {},
        rf"{IS_OLD.sum()} rows in levels that have no total .*: age='old'",
    ),
    (without("age", value="old"), MARGINS, {"on_bad_row": "skip"}, "have no total"),
    (
        without("age"),
        MARGINS,
        {"on_missing": "refuse"},
        rf"(?s)missing value of 'age':\n  row {IS_OLD.argmax() + 1}: .*skip",
    ),
    (without("income"), NUMERIC, {"on_missing": "refuse"}, "a missing value of 'income'"),
    (without("income", value=float("inf")), NUMERIC, {}, "a value of 'income' that is infinite"),
    (without("sex"), {"sex": {"f": 900, "m": None}}, {}, "no margin gives the population's size"),
    (
        without("region"),
        {"sex": {("north", "f"): 9}},
        {"by": "region"},
        "missing value of 'region'",
    ),
    (without("w", value=-1), MARGINS, {}, "a weight that is missing, negative"),
    (without("w", value=0), MARGINS, {}, r"starts at a weight of 0: age='65\+'"),
    (without("rw_2", value=0), MARGINS, {"replicates": "rw_*"}, r"replicate 'rw_2': age='65\+'"),
    (SAMPLE.assign(w=0), MARGINS, {}, "sum to 0"),
    (SAMPLE[:0], MARGINS, {}, "has no rows"),
    (SAMPLE, {"sex": {"f": 0, "m": 0}}, {}, "Every total is 0"),
    (SAMPLE, {"sex": {"f": -1, "m": 9}}, {}, "negative total for sex='f'"),
    (SAMPLE, {"sex": {"f": 0, "m": 9}}, {"bounds": (0.1, 9)}, "total of 0 needs weights of 0"),
    (SAMPLE, {"sex": 900}, {}, "A blank level asks for the total of a numeric column"),
    (SAMPLE, {"sex": [1, 2]}, {}, "Give a mapping"),
    (SAMPLE, {"gender": {"f": 1, "m": 2}}, {}, "no column 'gender'"),
    (SAMPLE, None, {}, "There are no totals"),
    (SAMPLE, MARGINS, {"bands": 3}, "no option 'bands'"),
    (
        SAMPLE,
        MARGINS | {"sex": {"f": 60, "m": 40}},
        {},
        r"different sums: .* but 100 in .*sex.*with %",
    ),
    (SAMPLE, {"sex": {"f": 0.5, "m": 0.4}}, {}, "counts or shares: .* sum to 0.9"),
    (SAMPLE, {"sex": {"f": "50%", "m": "40%"}}, {}, "sum to 90.0000%"),
    (SAMPLE, {"sex": {"f": "50%", "m": 50}}, {}, "both counts and percentages"),
    (SAMPLE, MARGINS | {"sex": {"f": 1e5, "m": None}}, {}, "leaves nothing for its blank"),
    (SAMPLE, MARGINS | {"income": 1e12}, {}, "No positive weights .* total of 'income' .* short"),
    (SAMPLE, MARGINS | {"income": 1e12}, {"bounds": (0.1, 9)}, "total of 'income' .* short"),
]


@pytest.mark.parametrize(
    ("table", "margins", "options", "cause"), CASES, ids=[c[-1][:30] for c in CASES]
)
def test_the_cause_is_named(table, margins, options, cause):
    assert re.search(cause, found := refusal(table, margins, **options)), found


def test_margins_that_only_empty_cells_set_at_odds():
    table = pd.DataFrame({"a": list("xxy"), "b": list("uvv"), "w": 1})
    message = refusal(table, {"a": {"x": 20, "y": 180}, "b": {"u": 150, "v": 50}})
    assert re.search("a='x' in .* over", message)
    assert re.search("b='u' in .* short", message)
    nested = refusal(
        table.assign(b=list("uvw")), {"a": {"x": 20, "y": 180}, "b": {"u": 5, "v": 25, "w": 170}}
    )
    assert "different sums for the rows of a='x': 20 in" in nested


@pytest.mark.parametrize("margins", [MARGINS, NUMERIC])
def test_the_least_high_and_the_greatest_low_are_those_of_a_programme_over_rows(margins):
    high = 1.02 * surveys.tightest(SAMPLE, margins, 0, 1)
    low = 0.98 * surveys.tightest(SAMPLE, margins, 100, -1)
    (_, least), (greatest, _) = (
        map(float, own.split(",")) for own in advised(refusal(margins=margins, bounds=(low, high)))
    )
    assert 1 < least / surveys.tightest(SAMPLE, margins, low, 1) < 1.002
    assert 1 > greatest / surveys.tightest(SAMPLE, margins, high, -1) > 0.998


@pytest.mark.parametrize("method", ["logit", "raking", "linear"])
@pytest.mark.parametrize("bounds", [(0.1, 1.1), (0.99, 1.01)])
def test_advised_bounds_work_for_every_replicate(method, bounds):
    job = {"weight": "w", "method": method, "replicates": "rw_*"}
    remedies = advised(refusal(bounds=bounds, **job))
    assert remedies
    for remedy in remedies:
        found, (low, high) = (
            distcal.weights(SAMPLE, MARGINS, bounds=remedy, **job),
            map(float, remedy.split(",")),
        )
        surveys.assert_met(found, MARGINS, "calibrated_rw_1")
        assert (
            (found["calibrated_rw_1"] / found["rw_1"])
            .dropna()
            .between(low - 1e-12, high + 1e-12)
            .all()
        )


def test_the_stratum_that_needs_the_widest_bounds_is_named():
    table = pd.DataFrame({"area": list(range(700)) * 2, "sex": ["f"] * 700 + ["m"] * 700, "w": 1})
    totals = {area: {"f": 3 if area == 611 else 1.5 + area / 700, "m": 1} for area in range(700)}
    message = refusal(table, {"sex": totals}, by="area", bounds=(0.5, 1.2))
    assert "for area='611'" in message
    assert advised(message) == ["0.5,3.001"]


def test_a_large_table_is_grouped_and_its_advice_still_works(monkeypatch):
    monkeypatch.setattr(failures, "MOST_EXACT_ROWS", 100)
    message = refusal(margins=NUMERIC, bounds=(0.1, 1.1))
    assert "would do is about" in message
    found = distcal.weights(SAMPLE, NUMERIC, weight="w", bounds=advised(message)[0])
    surveys.assert_met(found, NUMERIC)


def test_too_many_cells_are_refused(monkeypatch):
    monkeypatch.setattr(census, "MOST_SUMS", 40)
    assert "the limit for this job is 20" in refusal()


@pytest.mark.parametrize(
    ("options", "exact_rows"),
    [
        ({"weight_bounds": (5, 30)}, 20_000),
        ({"weight_bounds": (5, 30), "replicates": "rw_1"}, 100),
        ({"weight_bounds": (300, 400), "method": "linear"}, 20_000),
        ({"weight_bounds": (20, 40), "bounds": (0.2, 3)}, 20_000),
        ({"weight_bounds": (20, 40), "bounds": (0.99, 1.01)}, 20_000),
    ],
)
def test_advised_weight_bounds_work(options, exact_rows, monkeypatch):
    monkeypatch.setattr(failures, "MOST_EXACT_ROWS", exact_rows)
    remedies = refusal(**options).partition("Give ")[2].removesuffix(", or merge small levels.")
    for remedy in remedies.split(" or "):
        flags = {name.replace("-", "_"): own for name, own in re.findall(r"--(\S+) (\S+)", remedy)}
        found = distcal.weights(SAMPLE, MARGINS, weight="w", **options | flags)
        surveys.assert_met(found, MARGINS)
        low, high = map(float, flags["weight_bounds"].split(","))
        assert found["calibrated_weight"].between(low, high).all()
        if options == {"weight_bounds": (5, 30)}:
            assert 1 < high / surveys.tightest(SAMPLE.assign(w=1), MARGINS, 5, 1) < 1.01


@pytest.mark.parametrize(
    ("totals", "options"),
    [
        (lambda k: (20, 20, 20 + k * k / 50, 20 - k * k / 50), {}),
        (lambda k: (39, 1, 30, 10), {"bounds": (0.5, 2)}),
        (lambda k: (39, 1, 30, 10), {"weight_bounds": (5, 20)}),
        (lambda k: (30, 10, 30, 20 + k), {}),
    ],
)
def test_every_stratum_at_fault_is_named_and_no_other(totals, options):
    table = pd.DataFrame({"a": list("xxy"), "b": list("uvv"), "w": 10})
    wrong, areas = range(1, 30, 2), range(30)
    table = pd.concat([table.assign(area=k) for k in areas])
    own = {k: totals(k) if k in wrong else (25, 12, 11, 26) for k in areas}
    margins = {
        "a": {k: dict(zip("xy", own[k][:2], strict=True)) for k in areas},
        "b": {k: dict(zip("uv", own[k][2:], strict=True)) for k in areas},
    }
    message = refusal(table, margins, by="area", **options)
    assert set(map(int, re.findall(r"area='(\d+)'", message))) == set(wrong)
