"""Finding the classes without targets, and matching labels to them."""

import pyarrow as pa
import pytest

from distcal import InputError, Options
from distcal.pipeline.request import Request
from distcal.progress import ignore
from distcal.tables.formats.tags import tagged
from distcal.tables.validation.check import check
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
