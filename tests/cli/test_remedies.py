"""A command fails, its message names a remedy, and the command works once that is followed."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.labelled import overconfident
from tests.tables.formats.test_saved_tables import workbook

RUN = "run in.csv --targets t.csv --output out.csv"
FIT = "fit in.csv --label label --model m.json --method"
APPLY = "apply in.csv --model m.json --output out.csv"
EVALUATE = "evaluate in.csv"
SAMPLE = overconfident(60)
TABLE = SAMPLE.frame().assign(g=["x", "y"] * 30, w=2.0)
SCORES = ["p_a", "p_b", "p_c"]
BY = "g,a,b,c\nx,10,10,10\ny,{}\n"


def scores(values):
    return {"in.csv": TABLE.assign(**dict(zip(SCORES, values.T, strict=True)))}


def renamed(prefix):
    return {"in.csv": TABLE.rename(columns=lambda name: name.replace("p_", prefix))}


def totals(*values):
    return {"t.csv": "class,total\n" + "".join(map("{},{}\n".format, "abc", values))}


def save(files):
    for name, content in files.items():
        text = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)


@pytest.fixture
def follow(cli):
    """The remedy is flags to add, a whole new command, or files to write."""
    save({"in.csv": TABLE} | totals(20, 20, 20))

    def check(files, line, advice, remedy):
        save(files)
        failed = cli(line)
        assert failed.status != 0
        said = " ".join((failed.out + failed.err).split())
        assert advice in said
        if isinstance(remedy, dict):
            save(remedy)
            remedy = line
        for summary in Path().glob("*summary.json"):
            summary.unlink()
        done = cli("", *shlex.split(f"{line} {remedy}" if remedy.startswith("-") else remedy))
        assert done.status == 0, done.out + done.err
        return said

    return check


SHEET = [SCORES, *SAMPLE.p.tolist()]
STRICT = f"{RUN} --order strict"
FOURTH = {"in.csv": TABLE.assign(p_value=0.5)}
LOGITS = scores(SAMPLE.z)
DROP = "--columns, --input-kind scores and --rescale-targets"
DROPPED = "--columns a,b --input-kind scores --rescale-targets"
WIDE = {"t.csv": "a,b,c,Total\n30,30,0,60\n"}
LONG_BY = {"t.csv": "g,class,total\n" + "".join(f"{g},{c},10\n" for g in "xy" for c in "abc")}
OTHER_MODEL = {"other.csv": scores(SAMPLE.p[::-1])["in.csv"].assign(q_a=0.2, q_b=0.3, q_c=0.5)}
UNMET = {"in.csv": TABLE.assign(p_a=TABLE.p_a + TABLE.p_c, p_c=0.0)}
CASES = [
    # A class that flattens the others
    (totals(30, 30, 0), STRICT, DROP, DROPPED),
    (totals(30, 30, 0), STRICT, DROP, "--columns p_a,p_b --input-kind scores"),
    (totals(30, 29.9, 0.1), STRICT, DROP, DROPPED),
    (WIDE, STRICT, DROP, DROPPED),
    (WIDE | renamed(""), STRICT, DROP, DROPPED),
    (
        totals(30, 30, 0) | LOGITS,
        f"{STRICT} --input-kind logits",
        "with --columns and --rescale-targets",
        "--columns a,b --rescale-targets",
    ),
    (totals(30, 29.9, 0.1), STRICT, "use --order auto in place of any flags", RUN),
    (totals(30, 29.9, 0.1), STRICT, "--on-flatten rake gives up", "--on-flatten rake"),
    (UNMET, f"{RUN} --method rake", "--method project", "--method project"),
    # Totals
    (totals(5, 5, 5), RUN, "add --rescale-targets", "--rescale-targets"),
    (totals(40, 40, 40), RUN, "try --weight w", "--weight w"),
    (
        totals(40, 40, 40) | {"in.csv": TABLE.rename(columns={"w": "my w"})},
        RUN,
        "try --weight 'my w'",
        "--weight 'my w'",
    ),
    ({}, f"{RUN} --weight w", "leaving --weight out", RUN),
    ({"t.csv": "a,b,c,Total\n20,20,20,70\n"}, RUN, "add --rescale-targets", "--rescale-targets"),
    ({"t.csv": BY.format("10,10,10")}, RUN, "give it to --by", "--by g"),
    (LONG_BY, RUN, "give it to --by", "--by g"),
    (
        {"t.csv": 'a,b,c\n"1,234",900,900\n'},
        f"{RUN} --rescale-targets",
        "1234, add --decimal '.'",
        "--decimal .",
    ),
    # Columns and scores
    (FOURTH, RUN, "leave the column out with --columns", "--columns a,b,c"),
    (renamed("s_"), RUN, "set --input-prefix", "--input-prefix s_"),
    (renamed("s_") | {"t.csv": "a,b,c\n20,20,20\n"}, RUN, "--input-prefix", "--input-prefix s_"),
    ({"in.csv": TABLE.assign(q_a=0)}, RUN, "another --output-prefix", "--output-prefix r_"),
    (LOGITS, RUN, "add --input-kind logits", "--input-kind logits"),
    (scores(100 * SAMPLE.p), RUN, "--input-kind percent", "--input-kind percent"),
    (scores(np.exp(SAMPLE.z)), RUN, "logits or scores", "--input-kind scores"),
    (
        {"in.csv": TABLE.assign(p_a=TABLE.p_a.mask(TABLE.index == 3))},
        RUN,
        "add --on-bad-row skip",
        "--on-bad-row skip",
    ),
    # Files and settings
    ({"in.csv": TABLE.to_csv(sep=":", index=False)}, EVALUATE, "--separator", "--separator :"),
    (
        {"in.csv": TABLE.to_csv().encode("utf-16-le")},
        EVALUATE,
        "--encoding",
        "--encoding utf-16-le",
    ),
    ({"in.csv": workbook(SHEET, SHEET)}, EVALUATE, "Give --sheet", "--sheet 'Sheet 1'"),
    ({"out.csv": "mine"}, RUN, "Add --overwrite", "--overwrite"),
    ({"out.csv": "mine"}, RUN, "another --output", "--output other.csv"),
    ({"m.json": "mine"}, f"{FIT} temperature", "Add --overwrite", "--overwrite"),
    ({}, f"{RUN} --no-momentum", "add --solver dykstra", "--solver dykstra"),
    # Calibrators and measures
    (renamed("s_"), f"{FIT} temperature", "Set --input-prefix", "--input-prefix s_"),
    (renamed(""), f"{FIT} temperature", "list them in --columns", "--columns a,b,c"),
    (renamed("s_"), f"{FIT} ets --columns s_a,s_b,s_c", "set --input-prefix", "--input-prefix s_"),
    ({}, f"{FIT} gc-ts", "--features-prefix", "--features-prefix f_ --parameter partitions=1"),
    ({}, f"{FIT} beta --holdout g=x", "Leave them out", f"{FIT} beta"),
    ({"in.csv": TABLE[TABLE.label != "c"]}, f"{FIT} isotonic", "ets, irm", "--method irm"),
    ({}, f"{EVALUATE} --group g", "add --label", "--label label"),
    ({"t.csv": BY.format("10,10,10")}, f"{EVALUATE} --by g", "--targets", "--targets t.csv"),
    ({"other.csv": renamed("s_")["in.csv"]}, f"{EVALUATE} other.csv", "--compare", "--compare s_"),
    (OTHER_MODEL, f"{EVALUATE} other.csv", "add their prefix to --compare", "--compare q_,p_"),
    (
        {},
        "estimate-targets in.csv --labelled in.csv --output e.csv",
        "--labelled with --label",
        "--label label",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=[case[2] for case in CASES])
def test_the_remedy_works(follow, case):
    follow(*case)


@pytest.mark.parametrize("flag", ["", "--rescale-targets"])
def test_rescaling_is_not_advised_for_totals_of_0(follow, flag):
    empty, filled = {"t.csv": BY.format("0,0,0")}, {"t.csv": BY.format("10,10,10")}
    assert "--rescale" not in follow(empty, f"{RUN} --by g {flag}", "a positive total", filled)


@pytest.mark.parametrize(
    ("fit", "files", "advice", "remedy"),
    [
        ("temperature", FOURTH, "leave the column out with --columns", "--columns a,b,c"),
        ("temperature", renamed("s_"), "--input-prefix", "--input-prefix s_"),
        ("vector --input-kind logits", LOGITS, "with --input-kind logits", "--input-kind logits"),
    ],
)
def test_the_remedy_for_a_model_works(follow, cli, fit, files, advice, remedy):
    assert cli(f"{FIT} {fit}").status == 0
    follow(files, APPLY, advice, remedy)
