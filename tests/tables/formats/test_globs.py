"""A glob as a table."""

from pathlib import Path

import pandas as pd
import pytest

import distcal
from tests.tools import oracle

TOTALS = {"a": 0.45, "b": 0.55}

pytestmark = pytest.mark.usefixtures("cli")


def save(name, first, **more):
    frame = pd.DataFrame({"id": [first, first + 1], "p_a": [0.25, 0.5], "p_b": [0.75, 0.5], **more})
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        frame.to_parquet(name)
    elif name.endswith(".dta"):
        frame.to_stata(name, write_index=False)
    else:
        (frame.to_excel if name.endswith(".xlsx") else frame.to_csv)(name, index=False)


def calibrated(glob, **options):
    summary = distcal.run(glob, TOTALS, "out/q.parquet", overwrite=True, **options)
    assert summary.engine == "local"
    return pd.read_parquet("out/q.parquet")


@pytest.mark.parametrize("suffix", ["parquet", "csv", "csv.gz", "xlsx", "dta"])
def test_matches_are_read_in_order_with_their_keys(suffix):
    for first, name in enumerate(["g=x/p2", "g=x/p10", "g=y/p1", "g=y/other", "g=y/_p", ".g/p"]):
        save(f"in [old]/{name}.{suffix}", 2 * first)
    found = calibrated(f"in [old]/*/*p*.{suffix}")
    assert found["id"].tolist() == list(range(6))
    assert found["g"].tolist() == list("xxxxyy")


@pytest.mark.parametrize("root", ["t", "memory://globs"])
@pytest.mark.parametrize(
    ("glob", "firsts"),
    [("**/*.parquet", [0, 2, 4]), ("**", [0, 2, 4]), ("y=202[12]", [2, 4]), ("*/b.parquet", [4])],
)
def test_wildcards_mean_the_same_on_a_disk_and_at_a_url(root, glob, firsts):
    for first, name in enumerate(["y=2020/a", "y=2021/a", "y=2022/b"]):
        save(path := f"t/{name}.parquet", 2 * first)
        pd.read_parquet(path).to_parquet(f"{root}/{name}.parquet")
    assert calibrated(f"{root}/{glob}")["id"].tolist()[::2] == firsts


def test_a_name_that_exists_is_no_glob():
    save("a[1].csv", 0)
    save("a1.csv", 2)
    assert calibrated("a[1].csv")["id"].tolist() == [0, 1]


def test_a_new_match_is_another_input():
    save("a.csv", 0)
    calibrated("*.csv")
    assert "Reused" in distcal.run("*.csv", TOTALS, "out/q.parquet", reuse=True).warnings[0]
    save("b.csv", 2)
    assert len(calibrated("*.csv", reuse=True)) == 4


@pytest.mark.parametrize(
    ("glob", "output"), [("t/*.csv", "t/a.csv"), ("t/*.csv", "t/new.csv"), ("*/a.csv", "t")]
)
def test_no_output_may_change_what_the_glob_matches(glob, output):
    save("t/a.csv", 0)
    with pytest.raises(distcal.InputError, match="would change the input"):
        distcal.run(glob, TOTALS, output, overwrite=True)


def test_files_that_do_not_belong_together_are_named():
    with pytest.raises(distcal.InputError, match="matches no file"):
        calibrated("*.csv")
    save("a.csv", 0)
    save("b.csv", 2, extra=1)
    with pytest.raises(distcal.InputError, match=r"b.csv differ in the columns \['extra'\]"):
        calibrated("*.csv")
    Path("b.csv").write_text("id;p_a;p_b\n2;0,5;0,5\n")
    with pytest.raises(distcal.InputError, match=r"decimal commas in .*b.csv"):
        calibrated("*.csv")
    Path("b.csv").write_text("p_b,p_a,id\n0.1,0.9,2\n")
    assert calibrated("*.csv")["p_a"].tolist() == [0.25, 0.5, 0.9]


def test_files_that_show_no_decimal_mark_take_that_of_the_others():
    Path("a.csv").write_text("note;p_a;p_b\n")
    Path("b.csv").write_text("note;p_a;p_b\n1.5;1;0\n")
    Path("c.csv").write_text("note;p_a;p_b\nx;0,25;0,75\nx;0,125;0,875\n")
    found = calibrated("*.csv")
    assert found["p_a"].tolist() == [1, 0.25, 0.125]
    assert found["note"].tolist() == ["1.5", "x", "x"]


@pytest.mark.parametrize("glob", ["lake/t/*/*.parquet", "lake/**/*.parquet", "lake/t/g=1/*"])
def test_a_glob_cannot_bypass_a_delta_log(glob):
    save("a.parquet", 0, g=1)
    oracle("deltalake").write_deltalake("lake/t", pd.read_parquet("a.parquet"), partition_by="g")
    with pytest.raises(distcal.InputError, match="Delta"):
        calibrated(glob)


def test_a_glob_that_the_shell_expanded_is_explained(cli):
    assert "put it in quotes" in cli("run a.csv b.csv --targets t.csv --output out").err
