"""`distcal run` and `distcal verify`, from file to file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import distcal
from distcal.tables.formats import csv_source
from distcal.tables.formats.opening import open_table
from distcal.tables.output import write
from tests import oracles, samples
from tests.samples import SHARES

RUN = "run in.parquet --targets targets.csv"
RESULTS = ["q_a", "q_b", "q_c", "q_d"]
FILES = ["in.csv", "in.parquet", "targets.csv"]


def read(path):
    if path.endswith(".csv"):
        text = pd.read_csv(path, dtype=str)
        return text.assign(**text.drop(columns="id").map(float))
    return pd.read_parquet(path)


def listing():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "deep/out"])
@pytest.mark.parametrize("source", ["in.parquet", "in.csv"])
@pytest.mark.parametrize("partitioned", [False, True])
def test_every_format_to_every_format(cli, table, scheduler, source, output, partitioned):
    table = pd.concat([table[:12]] * 5, ignore_index=True).assign(id=table["id"])
    table.to_parquet("in.parquet", row_group_size=40)
    table.to_csv("in.csv", index=False)
    shared = "--targets targets.csv --weight w"
    if partitioned:
        shared += f" --partition-rows 36 --scheduler {scheduler}"
    assert cli(f"run {source} {shared} --order strict --output {output}").status == 0
    found = read(output)
    assert_frame_equal(found.drop(columns=RESULTS), table, check_exact=True)
    oracles.assert_guarantees(table.filter(like="p_"), found[RESULTS].to_numpy(), SHARES, table.w)
    assert cli(f"verify {output} {shared}").status == 0


def test_the_closing_lines_and_the_summary(cli, table):
    outcome = cli(f"{RUN} --order strict --output out --summary s.json")
    for words in "converged: 60 rows", "before", "10.800", "row sums", "gap", "spread kept":
        assert words in outcome.out
    assert "solving with qp" in outcome.err
    assert "\x1b" not in outcome.err
    summary = json.loads(Path("out/_summary.json").read_text())
    assert summary == json.loads(Path("s.json").read_text())
    p, q = table.filter(like="p_").to_numpy(), read("out")[RESULTS].to_numpy()
    assert (summary["status"], summary["engine"], summary["rows"]) == ("converged", "local", 60)
    assert summary["max_row_error"] == abs(q.sum(axis=1) - 1).max()
    assert summary["cost"] == pytest.approx(0.5 * ((q - p) ** 2).sum())
    assert summary["spread_kept"] == pytest.approx(
        (q.var(axis=0).sum() / p.var(axis=0).sum()) ** 0.5
    )
    assert summary["targets"] == dict(zip("abcd", SHARES, strict=True))


def test_classes_are_matched_by_name(cli, table):
    cli(f"{RUN} --output plain.parquet")
    table.rename(columns=lambda name: name.replace("p_", "s.")).to_parquet("in.parquet")
    Path("targets.csv").write_text("Total,Class\n33,d\n18,a\n\n27, c\n22,b\n")
    assert cli(f"{RUN} --output out.parquet --input-prefix s. --output-prefix t.").status == 0
    assert abs(read("out.parquet")["t.a"] - read("plain.parquet")["q_a"]).max() < 1e-7


def test_columns_leaves_out_a_lookalike(cli, table):
    table.assign(p_value=0.05).to_parquet("in.parquet")
    assert cli(f"{RUN} --output out --columns p_a,p_b,c,d").status == 0


@pytest.mark.parametrize(
    ("totals", "flag"),
    [([11, 13, 16, 21], ""), ([18, 22, 27, 33.5], ""), ([180, 220, 270, 330], "--rescale-targets")],
)
def test_rescaled_targets_are_noted(cli, table, totals, flag):
    samples.write_targets(Path("targets.csv"), totals)
    outcome = cli(f"{RUN} --order strict --output out {flag}")
    assert outcome.status == 0
    assert "rescaled" in outcome.out
    oracles.assert_guarantees(table.filter(like="p_"), read("out")[RESULTS].to_numpy(), totals)


def test_a_folder_is_read_in_natural_order_with_its_partition_columns(cli, table):
    for k in range(12):
        Path(f"parts/year={k // 6}").mkdir(parents=True, exist_ok=True)
        table[5 * k : 5 * k + 5].to_parquet(f"parts/year={k // 6}/part.{k}.parquet", index=False)
    Path("parts/_SUCCESS").touch()
    assert cli("run parts --targets targets.csv --output out").status == 0
    assert read("out")["id"].tolist() == table["id"].tolist()
    assert read("out")["year"].tolist() == ["0"] * 30 + ["1"] * 30


@pytest.mark.parametrize("most_rows", [1, 7, 25, 1000])
@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_pieces_cover_the_table_in_order(tmp_path, monkeypatch, name, most_rows):
    awkward = ['say "hi"', "a,b", "line\nbreak", "", "NA", "007", '"', "é\r\n"]
    table = pd.DataFrame({"text": awkward * 8, "n": list(map(str, range(64)))})
    table.to_parquet(tmp_path / "t.parquet", row_group_size=20)
    table.to_csv(tmp_path / "t.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    monkeypatch.setattr(csv_source, "_BLOCK_BYTES", 64)
    pieces = open_table(tmp_path / name, distcal.Options()).split(most_rows, lambda: tmp_path)
    assert all(len(piece.read()) == piece.rows <= most_rows for piece in pieces)
    assert pa.concat_tables(p.read() for p in pieces).to_pydict() == table.to_dict("list")


def test_csv_text_passes_through_unchanged(cli):
    lines = ["id,note,p_a,p_b", '007,"a, ""b""",0.90,.10', "12345678901234567890,NA,4e-1,0.6"]
    Path("in.csv").write_text("\n".join(lines))
    samples.write_targets(Path("targets.csv"), [1, 1])
    assert cli("run in.csv --targets targets.csv --output out.csv").status == 0
    assert [line.rsplit(",", 2)[0] for line in Path("out.csv").read_text().splitlines()] == lines


def test_csv_columns_become_numbers_only_where_nothing_is_lost(cli):
    Path("in.csv").write_text("zip,age,score,p_a,p_b\n02134,41,1.5,0.9,0.1\n10001,,2,0.4,0.6\n")
    samples.write_targets(Path("targets.csv"), [1, 1])
    cli("run in.csv --targets targets.csv --output out.parquet")
    found = pq.read_table("out.parquet").select(["zip", "age", "score"])
    assert found.to_pydict() == {"zip": ["02134", "10001"], "age": [41, None], "score": [1.5, 2.0]}


def test_parquet_types_pass_through(cli, table):
    table = table.assign(
        kind=pd.Categorical(["x", "y"] * 30),
        day=pd.date_range("2024-01-01", periods=60, tz="UTC"),
        items=[[i] for i in range(60)],
    ).set_index("id")
    table.to_parquet("in.parquet")
    assert cli(f"{RUN} --output out.parquet").status == 0
    assert_frame_equal(read("out.parquet").drop(columns=RESULTS), read("in.parquet"))


@pytest.mark.parametrize("output", ["out.parquet", "out"])
def test_an_output_is_replaced_only_on_request(cli, table, output):
    cli(f"{RUN} --output {output}")
    first = read(output)
    refused = cli(f"{RUN} --weight w --output {output}")
    assert (refused.status, "--overwrite" in refused.err) == (2, True)
    assert_frame_equal(read(output), first)
    assert cli(f"{RUN} --weight w --output {output} --overwrite").status == 0
    assert not read(output).equals(first)


@pytest.mark.parametrize("output", ["out.parquet", "out"])
def test_a_failed_write_leaves_the_old_output_and_nothing_else(cli, table, monkeypatch, output):
    cli(f"{RUN} --output {output}")
    first, files = read(output), listing()

    def full_disk(file, schema, **settings):
        file.write(b"PAR1")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(write.pq, "ParquetWriter", full_disk)
    outcome = cli(f"{RUN} --weight w --output {output} --overwrite")
    assert (outcome.status, "No space left" in outcome.err) == (5, True)
    assert listing() == files
    assert_frame_equal(read(output), first)


@pytest.mark.parametrize(
    ("flags", "status", "name"),
    [
        ("--solver dykstra --max-iter 3", 3, "iteration_limit"),
        ("--order strict --min-spread 0.99", 4, "flattened"),
    ],
)
def test_an_unconverged_run_writes_only_its_summary(cli, table, flags, status, name):
    assert cli(f"{RUN} --output out {flags}").status == status
    assert listing() == sorted([*FILES, "out.summary.json"])
    summary = distcal.Summary.read("out.summary.json")
    assert (summary.status, summary.output) == (name, None)
    assert cli(f"{RUN} --output out {flags} --keep-unconverged").status == status
    assert listing() == sorted([*FILES, "out"])
    assert_array_equal(read("out")["id"], table["id"])


def swap_two_rows(q):
    return q[[1, 0, *range(2, len(q))]]


def spoil(row, change):
    return lambda q: q + np.outer(np.arange(len(q)) == row, change)


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (swap_two_rows, "out of order"),
        (spoil(3, [1e-8, 0, 0, 0]), "rows miss a sum of 1"),
        (lambda q: 0.99 * q + 0.0025, "shares miss their targets"),
        (spoil(3, [2, -2, 0, 0]), "2 values are not numbers from 0 to 1"),
        (lambda q: np.where(q == q[3, 0], np.nan, q), "not numbers from 0 to 1"),
    ],
)
def test_verify_finds_each_broken_guarantee(cli, table, tamper, complaint):
    cli(f"{RUN} --order strict --output out.parquet")
    found = read("out.parquet")
    found[RESULTS] = tamper(found[RESULTS].to_numpy())
    found.to_parquet("out.parquet")
    outcome = cli("verify out.parquet --targets targets.csv")
    assert outcome.status == 1
    assert complaint in outcome.out


def test_verify_applies_the_tie_rule(cli):
    samples.frame(samples.softmax(80).round(1)).to_parquet("in.parquet")
    samples.write_targets(Path("targets.csv"))
    cli(f"{RUN} --order strict --output free")
    cli(f"{RUN} --order strict --output equal --ties equal")
    assert cli("verify free --targets targets.csv").status == 0
    assert cli("verify equal --targets targets.csv --ties equal").status == 0
    assert cli("verify free --targets targets.csv --ties equal").status == 1


def test_linked_folders_are_read_and_broken_links_refused(cli, table):
    for folder, rows in ("parts/s=1", table[:30]), ("elsewhere", table[30:]):
        Path(folder).mkdir(parents=True)
        rows.to_parquet(f"{folder}/part.parquet", index=False)
    Path("parts/s=2").symlink_to("../elsewhere")
    job = "run parts --targets targets.csv --output out --overwrite"
    assert "60 rows" in cli(job).out
    Path("parts/s=3").symlink_to("../absent")
    assert "leads nowhere" in cli(job).err


@pytest.mark.parametrize("codes", [("250.1", "250.10"), ("1.5", "123456789012345.6789")])
def test_decimal_codes_stay_text(cli, codes):
    Path("in.csv").write_text("code,p_a,p_b\n{},0.9,0.1\n{},0.4,0.6\n".format(*codes))
    samples.write_targets(Path("targets.csv"), [1, 1])
    cli("run in.csv --targets targets.csv --output out.parquet")
    assert tuple(read("out.parquet")["code"]) == codes


def test_no_output_appears_if_its_summary_cannot_be_written(cli, table, monkeypatch):
    def full_disk(*args, **settings):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("distcal.storage.records.write_bytes", full_disk)
    assert cli(f"{RUN} --output out.parquet").status == 5
    assert listing() == FILES


def test_a_failed_overwrite_says_that_the_old_output_remains(cli, table):
    cli(f"{RUN} --output out.parquet")
    assert (
        "earlier run's"
        in cli(f"{RUN} --output out.parquet --overwrite --order strict --min-spread 1").out
    )


def test_verify_never_takes_results_for_scores(cli, table):
    table.rename(columns=lambda name: name.removeprefix("p_")).to_parquet("in.parquet")
    cli(f"{RUN} --order strict --output out.parquet --output-prefix p_")
    found, names = read("out.parquet"), ["p_a", "p_b", "p_c", "p_d"]
    found[names] = found[names].to_numpy()[::-1]
    found.to_parquet("out.parquet")
    assert cli("verify out.parquet --targets targets.csv --output-prefix p_").status == 1
    assert cli("verify in.csv --targets targets.csv --output-prefix p_").status == 2
