"""Finding the classes without targets, and matching labels to them."""

import pyarrow as pa
import pytest
from pyarrow import csv

import distcal
from distcal import InputError, Options
from distcal.job.request import Request
from distcal.progress import ignore
from distcal.tables.formats.tags import tagged
from distcal.tables.validation.check import check
from distcal.tables.validation.faults import Faults
from distcal.tables.validation.labels import MISSING, LabelIndex, read_labels, scored_columns


def test_classes_come_from_the_prefix_or_the_columns_in_the_tables_order():
    names = ["id", "p_b", "p_a", "p_weight", "p_true", "c"]
    found = scored_columns("t", names, Options(weight="p_weight"), ["p_true"])
    assert (found.classes, found.results) == (["b", "a"], ["q_b", "q_a"])
    found = scored_columns("t", names, Options(columns=["c", "a"]))
    assert (found.classes, found.scores) == (["a", "c"], ["p_a", "c"])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["p_a", "b"], {}, "at least two classes"),
        (["p_a", "p_b", "p_a"], {}, "more than one column"),
        (["p_a", "p_b"], {"weight": "w"}, "no column 'w' for --weight"),
        (["p_a", "p_b"], {"columns": ["a", "z"]}, "no column 'z' for --columns"),
        (["p_a", "a"], {"columns": ["a", "p_a"]}, "two columns"),
    ],
)
def test_columns_that_name_no_classes_are_refused(names, options, message):
    with pytest.raises(InputError, match=message):
        scored_columns("t", names, Options(**options))


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (pa.array(["y", " x ", None]), ["x", "y"]),
        (pa.array(["y", "x", ""]).dictionary_encode(), ["x", "y"]),
        (pa.array(["New York", "OHIO", "NaN"]), ["ohio", "new_york"]),
        (pa.array([1, 2, None]), ["2", "1"]),
        (pa.array([1.0, 2.0, float("nan")]), ["2", "1"]),
        (pa.array(["1.0", "2", None]), ["2.0", "1"]),
        (pa.array([True, False, None]), ["0", "1"]),
        (pa.array([True, False, None]), ["False", "True"]),
        (pa.array(["01", "1", None]), ["1", "01"]),
    ],
)
def test_labels_match_by_name_whatever_their_type(cells, classes):
    table = pa.table({"y": cells})
    assert LabelIndex("t", table.schema, "y", classes).numbers(table).tolist() == [1, 0, MISSING]


def test_codes_match_by_their_value_labels_unless_that_is_in_doubt():
    def numbers(classes, *labels):
        field = tagged(pa.field("y", pa.float64()), value_labels=labels, missing=[[8, 9]])
        table = pa.table([[1.0, 2.0, 9.0]], schema=pa.schema([field]))
        return LabelIndex("t", table.schema, "Y", classes).numbers(table).tolist()

    assert numbers(["no", "yes"], (1.0, "Yes"), (2.0, "No"), (9.0, "Refused")) == [1, 0, MISSING]
    assert numbers(["1", "2"], (1.0, "Yes"), (2.0, "No")) == [0, 1, MISSING]
    with pytest.raises(InputError, match="name different classes"):
        numbers(["1", "2"], (1, "2"), (2, "1"))


def test_an_unknown_label_is_refused_by_name_and_row(table, tmp_path):
    table.assign(y=["a"] * 44 + ["0"] + [""] * 15).to_csv("labelled.csv", index=False)
    request = Request.of("labelled.csv", {"partition_rows": 100})
    columns = scored_columns("t", request.source.schema.names, request.options)
    with request.opened(4, ignore) as (opened, _):
        checked = check(opened, columns, request.options)
        with pytest.raises(InputError, match="row 45: y is '0'"):
            read_labels(checked, "y", columns.classes)
        with pytest.raises(InputError, match="no column 'z' for --label"):
            read_labels(checked, "z", columns.classes)


def outcomes(score, cells, **tags):
    """Each row is checked as a piece of its own, so none sees the others' labels."""
    table = pa.table(
        [cells], schema=pa.schema([tagged(pa.field("y", pa.array(cells).type), **tags)])
    )
    index = LabelIndex("t", table.schema, "y", [score, f"not {score}"])
    pieces = [table.slice(k, 1) for k in range(len(table))]
    faults = (index.faults(piece, index.numbers(piece), k) for k, piece in enumerate(pieces))
    sum(faults, Faults()).refuse("t")
    return index.numbers(table).tolist()


@pytest.mark.parametrize(
    ("score", "event", "rest"),
    [
        *(("vote", *pair) for pair in [(1, 0), (1, -1), (1.0, -1.0), ("+1", "−1"), (True, False)]),
        *(("vote", *pair) for pair in [("Yes", "No"), ("Y", "N"), ("positive", "negative")]),
        ("vote", "vote", "not vote"),
        ("spam", "Spam", "ham"),
        ("1", 1, -1),
        ("1", 1, 2),
        ("yes", "yes", "no"),
        ("no", "no", "yes"),
        ("0", 0, 1),
        ("-1", -1, 1),
        ("False", False, True),
    ],
)
def test_one_score_takes_any_clear_pair_of_labels(score, event, rest):
    assert outcomes(score, [rest, event, None, rest]) == [1, 0, MISSING, 1]


@pytest.mark.parametrize(
    ("score", "cells"),
    [
        ("vote", [1, 0, -1]),
        ("vote", [1, 2]),
        ("vote", ["a", "b"]),
        ("vote", ["voted", None]),
        ("vote", ["yes", "no", "maybe"]),
        ("spam", ["spam", "ham", "spma"]),
        ("2", [1, 2]),
        ("no", [1, 0]),
    ],
)
def test_labels_that_leave_the_event_in_doubt_are_refused(score, cells):
    with pytest.raises(InputError, match=f"score's event:\n  row 1: y is {cells[0]!r}"):
        outcomes(score, cells)


def test_one_score_follows_value_labels_and_missing_values():
    tags = {"value_labels": [(1.0, "No"), (2.0, "Yes")], "missing": [[-1, -1]]}
    assert outcomes("vote", [1.0, 2.0, -1.0], **tags) == [1, 0, MISSING]
    assert outcomes("spam", ["spam", "NA", "ham"]) == [0, MISSING, 1]


@pytest.mark.parametrize(("score", "y"), [("p", "1 -1 1"), ("p", "y n y"), ("p_no", "no yes no")])
def test_evaluate_measures_one_score_against_its_event(score, y, tmp_path):
    csv.write_csv(pa.table({score: [0.9, 0.2, 0.6], "y": y.split()}), tmp_path / "t.csv")
    (found,) = distcal.evaluate(tmp_path / "t.csv", label="y", score=score).sets.values()
    assert found.brier == pytest.approx(2 * (0.1**2 + 0.2**2 + 0.4**2) / 3)
    csv.write_csv(pa.table({score: [0.9, 0.2, 0.6], "y": [1, 0, -1]}), tmp_path / "t.csv")
    with pytest.raises(InputError, match="row 3: y is '-1'"):
        distcal.evaluate(tmp_path / "t.csv", label="y", score=score)
