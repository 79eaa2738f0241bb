"""Jobs with several margins, blank totals and ranges, from Python and from the command line."""

import json

import numpy as np
import pandas as pd
import pytest

import distcal
from distcal.probabilities import margins as fitting
from tests.margins import CLASSES, P, Q, saved, sums, voters

NAMES = "county", "age", "sex"


@pytest.fixture
def table():
    return voters()


def margins_of(table, *names, weight=None):
    return {name: sums(table, name, weight=weight) for name in names or NAMES}


def assert_met(result, margins, weight=None):
    for name, lines in margins.items():
        given = lines.merge(sums(result, name, "q_", weight), on=[name, "class"]).dropna()
        assert len(given)
        np.testing.assert_allclose(given.total_y, given.total_x, atol=1e-6)


def traded(lines, level, amount):
    """So much moves from class b to class a, in the level."""
    signs = lines["class"].map({"a": 1, "b": -1, "c": 0}) * (lines.iloc[:, 0] == level)
    return lines.assign(total=lines.total + amount * signs)


def refusal(*args, **keywords):
    with pytest.raises(distcal.InputError) as raised:
        distcal.calibrate(*args, **keywords)
    return str(raised.value)


def reversed_pairs(table):
    p, q = table[P].to_numpy(), table[Q].to_numpy()
    below = p[:, None] < p
    return (below & (q[:, None] > q)).sum() / below.sum()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": "strict"},
        {"distance": "kl"},
        {"distance": "kl", "bands": 3},
        {"method": "rake"},
    ],
    ids=str,
)
def test_every_margin_is_met_and_cells_take_rakings_totals(table, options):
    margins = margins_of(table, "county", "precinct", "age", weight="w")
    result = distcal.calibrate(table, None, "w", margins=margins, **options)
    raked = distcal.calibrate(table, None, "w", margins=margins, method="rake")
    assert result.converged
    assert_met(result.table, margins, "w")
    cells = [sums(r.table, ["precinct", "age"], "q_", "w").total for r in (result, raked)]
    np.testing.assert_allclose(*cells, atol=1e-6)
    assert [own["by"] for own in result.margins] == [["county"], ["precinct"], ["age"]]
    assert result.pairs_kept_overall == pytest.approx(pairs_kept(result.table))


def pairs_kept(table):
    p, q, w = table[P].to_numpy(), table[Q].to_numpy(), table.w.to_numpy()
    below = (p[:, None] < p) * np.outer(w, w)[..., None]
    return 1 - (below * (q[:, None] > q)).sum() / below.sum()


def test_order_holds_in_each_cell_and_the_summary_says_that_it_does_not_between_them(table):
    result = distcal.calibrate(table, margins=margins_of(table), order="strict")
    assert not any(reversed_pairs(cell) for _, cell in result.table.groupby(list(NAMES)))
    assert result.pairs_kept_overall == pytest.approx(1 - reversed_pairs(result.table))
    assert result.pairs_kept_overall < 0.99
    assert any("and not between cells" in note for note in result.warnings)


def test_each_way_to_give_margins_gives_the_same_table(cli, table, tmp_path):
    flags, margins = saved(tmp_path, table, *NAMES), margins_of(table)
    stacked = pd.concat(
        lines.rename(columns={name: "level"}).assign(variable=name)
        for name, lines in margins.items()
    )
    stacked.to_csv("stacked.csv", index=False)
    stacked.to_parquet("stacked.parquet")
    wide = margins["age"].pivot(index="age", columns="class", values="total")
    wide.div(wide.sum(axis=1), axis=0).iloc[::-1, ::-1].to_excel("age.xlsx")
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/list.toml").write_text(
        f"margin = {json.dumps([f'{name}=../{name}.csv' for name in NAMES])}"
    )
    (tmp_path / "jobs/table.toml").write_text(
        "[margin]\n" + "".join(f'{name} = "../{name}.csv"\n' for name in NAMES)
    )
    expected = distcal.calibrate(table, margins=margins, method="rake").q
    for given in (
        flags,
        "--margins stacked.csv",
        "--margins stacked.parquet",
        "--targets county.csv --by county --margin age=age.xlsx --margin sex=sex.csv",
        "--config jobs/list.toml",
        "--config jobs/table.toml",
    ):
        ran = cli(f"run in.parquet {given} --method rake --output out.parquet --overwrite")
        assert (ran.status, "Warning" in ran.err) == (0, False), ran.err
        np.testing.assert_allclose(pd.read_parquet("out.parquet")[Q], expected, atol=1e-8)
        assert [own["by"] for own in summary_of("out.parquet").margins] == [[n] for n in NAMES]


def summary_of(output):
    return distcal.Summary.read(f"{output}.summary.json")


def test_a_margin_of_two_columns_and_an_overall_one_in_a_stacked_table(table):
    both, county = sums(table, ["age", "sex"]), sums(table, "county")
    overall = county.groupby("class", as_index=False).total.sum()
    stacked = pd.concat(
        [
            overall.assign(variable="", level=""),
            both.assign(variable="age,sex", level=both.age + "," + both.sex),
            county.assign(variable="county", level=county.county),
        ]
    )[["variable", "level", "class", "total"]]
    found = distcal.calibrate(table, margins=stacked, method="rake")
    margins = {("age", "sex"): both, "county": county}
    expected = distcal.calibrate(table, overall, margins=margins, method="rake")
    np.testing.assert_allclose(found.q, expected.q, atol=1e-9)
    np.testing.assert_allclose(sums(found.table, ["age", "sex"], "q_").total, both.total, atol=1e-6)


def test_one_known_total_leaves_the_other_classes_in_proportion(table):
    result = distcal.calibrate(table, {"a": 150, "b": None, "c": np.nan}, method="rake")
    assert result.q.q_a.sum() == pytest.approx(150)
    np.testing.assert_allclose(result.q.q_b / result.q.q_c, table.p_b / table.p_c, 1e-7)
    assert "leaves 2 of 3 totals blank" in result.warnings[0]
    assert result.levels[0]["high"] == {"a": 150, "b": None, "c": None}


def test_precincts_with_no_result_fall_back_on_their_county(table):
    margins = margins_of(table, "county", "precinct")
    margins["precinct"] = margins["precinct"].query("precinct not in (1, 2)")
    assert "--missing-strata free" in refusal(table, margins=margins)
    result = distcal.calibrate(table, margins=margins, missing_strata="free", method="rake")
    assert_met(result.table, margins)
    unlisted = result.table.query("precinct in (1, 2)")
    factors = unlisted[Q].to_numpy() / unlisted[P].to_numpy()
    assert np.ptp(factors / factors[:, :1], axis=0).max() < 1e-7


@pytest.mark.parametrize(
    "options",
    [{}, {"order": "strict"}, {"method": "rake"}, {"distance": "kl", "bands": 4}],
    ids=str,
)
def test_rows_under_no_total_stay_as_they_are(table, options):
    lines = sums(table, "precinct").query("precinct > 0")
    lines.loc[lines.precinct == 1, "total"] = np.nan
    result = distcal.calibrate(table, lines, by="precinct", missing_strata="free", **options)
    assert result.converged
    assert_met(result.table, {"precinct": lines})
    free = result.table.query("precinct < 2")
    np.testing.assert_array_equal(free[Q], free[P])


@pytest.mark.parametrize(
    "text",
    [
        "class,total,low,high\na,10,150,180\nb,,,\nc,NA,,",
        "class,low,high\na,50%,60%\nb,,\nc,,",
        "class,share,low,high\na,,0.5,\nb,,,\nc,,,0.9",
        "class;total;Low;HIGH\na;;150,0;180,5\nb;;;\nc;;;",
        "class,low,high\na,50%,60%\nb,,\nc,-2%,90%",
        "class,share\na,0.5\nb,\nc,",
        "a,b,c\n50%,,",
    ],
)
def test_a_range_binds_at_its_nearer_end_in_any_unit(cli, table, tmp_path, text):
    saved(tmp_path, table)
    (tmp_path / "t.csv").write_text(text)
    assert cli("run in.parquet --targets t.csv --output out.parquet --method rake").status == 0
    assert pd.read_parquet("out.parquet").q_a.sum() == pytest.approx(150)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("class,total\na,0.5\nb,\nc,", "could be counts or shares"),
        ("class,low,high\na,0.4,0.5\nb,0.1,0.3\nc,,", "Write shares with %"),
        ("class,total\na,301\nb,\nc,", "need at least 301, for a weight of 300"),
        ("class,low,high\na,,50\nb,,50\nc,,50", "allow at most 150"),
        ("class,share\na,45\nb,\nc,", "need at least 45 as shares of 1"),
        ("class,low,high\na,90,80\nb,,\nc,,", "Line 2 of t.csv has a low that is above its high"),
        ("class,low,high\na,40%,150\nb,,\nc,,", "the high 150, among percentages"),
        ("class,low,high\na,,-4\nb,,\nc,,", "the high '-4'"),
        ("class,total\na,\nb,\nc,", "Every total in t.csv is blank"),
        ("class,total\na,150", "with a blank total where it is not known"),
        ("class;total\na;1,234\nb;\nc;", "--decimal"),
    ],
)
def test_partial_totals_that_cannot_be_read_or_met(cli, table, tmp_path, text, words):
    saved(tmp_path, table)
    (tmp_path / "t.csv").write_text(text)
    ran = cli("run in.parquet --targets t.csv --output out.parquet")
    assert (ran.status, words in ran.err) == (2, True), ran.err


@pytest.mark.parametrize(
    "column", ["se", "MOE", "Margin of error", "std_err", "ci95", "lower", "totalSE", "LCL"]
)
def test_a_column_of_uncertainty_gets_a_note(table, column):
    lines = sums(table, "sex").assign(**{column: 3.0})
    notes = distcal.calibrate(table, lines, by="sex", method="rake").warnings
    assert any(repr(column) in note and "low and high" in note for note in notes)


def test_margins_that_disagree_are_refused_with_both_sums(table):
    margins = margins_of(table)
    own = margins["county"].query("`class` == 'a'").total.sum()
    margins["age"] = traded(margins["age"], "65+", 9)
    message = refusal(table, margins=margins)
    for words in "margins['county']", "margins['age']", "class 'a'", f"{own:.8g}", f"{own + 9:.8g}":
        assert words in message


def test_nested_margins_are_compared_in_each_county(table):
    margins = margins_of(table, "county", "precinct")
    margins["precinct"] = traded(traded(margins["precinct"], 0, 4), 5, -4)
    assert "in county='" in refusal(table, margins=margins)


@pytest.mark.parametrize("known", [CLASSES, ["a"]])
def test_later_margins_are_fitted_to_the_first_when_asked(table, known):
    margins = margins_of(table)
    poll = traded(margins["age"], "65+", 9)
    margins["age"] = poll.assign(total=poll.total.where(poll["class"].isin(known)))
    result = distcal.calibrate(table, margins=margins, rescale_targets=True)
    assert result.converged
    assert_met(result.table, {name: margins[name] for name in ("county", "sex")})
    found, weights = sums(result.table, "age", "q_"), poll.groupby("age").total.transform("sum")
    moved = ((found.total - margins["age"].total).abs() / weights).max()
    assert [own["moved"] for own in result.margins] == pytest.approx([0, moved, 0], abs=1e-8)
    assert any(f"moved by {100 * moved:.2g} points" in note for note in result.warnings)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("excess", [0.01, 3])
def test_blanks_give_way_before_stated_totals_do(table, sign, excess):
    """The precincts with results leave the third less than nothing, or more than it can hold."""
    margins, third = margins_of(table, "county", "precinct"), table.query("precinct == 2")
    spare = third.true_a.sum() if sign > 0 else len(third) - third.true_a.sum()
    stated = margins["precinct"].query("precinct != 2").copy()
    stated.loc[stated["class"] != "a", "total"] = np.nan
    room = (
        stated.total
        if sign < 0
        else stated.precinct.map(table.precinct.value_counts()) - stated.total
    )
    room = room.where(stated.precinct < 2, 0)
    stated["total"] += sign * (spare + excess) * room / room.sum()
    margins["precinct"] = stated
    job = {"margins": margins, "missing_strata": "free", "method": "rake"}
    if excess > 1:  # More than rounding, so the third's totals would be made up.
        assert "a level that it does not list" in refusal(table, rescale_targets=True, **job)
        return
    result = distcal.calibrate(table, **job)
    assert result.converged
    met = stated.dropna().merge(sums(result.table, "precinct", "q_"), on=["precinct", "class"])
    assert (met.total_x - met.total_y).abs().sum() == pytest.approx(excess, abs=1e-5)


def test_two_partial_sources_bind_a_third_between_them(table):
    margins = margins_of(table, "county", "precinct", "age")
    margins["county"] = margins["county"].query("county == 'Adams'")
    margins["precinct"] = margins["precinct"].query("precinct > 2")
    margins["age"] = traded(margins["age"], "65+", 9)
    job = {"margins": margins, "missing_strata": "free", "method": "rake"}
    assert "in `margins['county']` with `margins['precinct']`, but" in refusal(table, **job)
    result = distcal.calibrate(table, rescale_targets=True, **job)
    assert result.converged
    assert_met(result.table, {name: margins[name] for name in ("county", "precinct")})


def test_skipped_rows_excuse_only_what_they_cause(table):
    margins = margins_of(table)
    table.loc[table.query("county == 'Adams' and age == '65+'").index[:25], "p_a"] = np.nan
    job = {"margins": margins, "on_bad_row": "skip", "method": "rake"}
    notes = distcal.calibrate(table, **job).warnings
    assert any("as it counts skipped rows too" in note for note in notes)
    margins["age"] = traded(margins["age"], "65+", 9)
    assert "disagree" in refusal(table, **job)


def test_bare_percentages_beside_blanks_are_not_taken_for_counts(table):
    poll = {"f": {"a": 40, "b": 35, "c": 25}, "m": {"a": 48, "b": None, "c": None}}
    assert "Write shares with %" in refusal(table, margins={"sex": poll})
    poll["m"]["a"] = "48%"
    result = distcal.calibrate(table, margins={"sex": poll}, method="rake").table
    assert result.groupby("sex").q_a.mean().tolist() == pytest.approx([0.4, 0.48])


def test_a_total_that_a_range_replaces_gets_a_note(table):
    lines = pd.DataFrame({"class": CLASSES, "total": 100, "low": [90, None, None]})
    notes = distcal.calibrate(table, lines, method="rake").warnings
    assert any("not to its total, starting with line 2" in note for note in notes)


@pytest.mark.parametrize("seed", [1, 12])
def test_weightless_rows_whose_zeros_rise_do_not_break_the_certificate(seed):
    rng = np.random.default_rng(seed)
    table = voters(int(rng.integers(60, 200)), seed)
    p = table[P].to_numpy() * (rng.random((len(table), 3)) > 0.25)
    p[p.sum(axis=1) == 0] = 1
    table[P] = p / p.sum(axis=1, keepdims=True)
    table["w"] *= rng.random(len(table)) > 0.2
    margins = {name: sums(table, name, weight="w") for name in ("precinct", "age", "sex")}
    assert distcal.calibrate(table, margins=margins, weights="w", distance="kl", bands=5).converged


def test_whole_counts_may_differ_by_their_rounding():
    table = voters(3000)
    margins = {name: lines.round() for name, lines in margins_of(table).items()}
    result = distcal.calibrate(table, margins=margins, method="rake")
    assert any("fitted to the margins before it, as rounding" in note for note in result.warnings)
    margins["age"] = traded(margins["age"], "65+", 9)
    assert "disagree" in refusal(table, margins=margins, method="rake")


@pytest.mark.parametrize("excess", [3, 1e-3])
def test_margins_that_no_table_meets_name_the_levels_and_take_one_pass(table, monkeypatch, excess):
    in_college = (table.age == "18-29") & (table.precinct < 4)
    table["town"] = np.where(in_college, "College", np.resize(list("ABCD"), len(table)))
    margins, young = margins_of(table, "town", "age"), table.query("age == '18-29'")
    amount = young.query("town != 'College'").true_a.sum() + excess
    margins["town"] = traded(margins["town"], "College", amount)
    for town in "ABCD":
        margins["town"] = traded(margins["town"], town, -amount / 4)
    passes, respond = [], fitting.MarginFit._respond
    monkeypatch.setattr(fitting.MarginFit, "_respond", lambda *a: passes.append(1) or respond(*a))
    message = refusal(table, margins=margins)
    assert message.startswith("No table meets all the margins")
    assert "town='College'" in message
    assert "age='18-29'" in message
    assert len(passes) == 1


def test_zeros_stop_raking_but_not_the_remedy(table):
    margins, old = margins_of(table), table.age == "65+"
    table.loc[old, ["p_a", "p_b"]] = np.outer(table.p_a + table.p_b, [0, 1])[old]
    message = refusal(table, margins=margins, method="rake")
    assert "age='65+'" in message
    assert "--method project" in message
    assert_met(distcal.calibrate(table, margins=margins).table, margins)


def test_one_score_with_margins_blanks_and_a_range(table):
    county, age = (table.groupby(name).true_a.sum() for name in ("county", "age"))
    shares = (age / table.groupby("age").size()).rename("share").to_frame()
    shares = shares.assign(low=[None, None, 0.6], share=[shares.share.iloc[0], None, None])
    margins = {"county": county, "age": shares}
    result = distcal.calibrate(table[["p_a", *NAMES]], margins=margins, score="a").table
    np.testing.assert_allclose(result.groupby("county").q_a.sum(), county)
    assert result.groupby("age").q_a.sum().iloc[0] == pytest.approx(age.iloc[0])
    assert result.groupby("age").q_a.mean().iloc[2] == pytest.approx(0.6)


def test_weightless_cells_and_skipped_rows(table):
    table.loc[(table.age == "65+") & (table.county == "Adams"), "w"] = 0.0
    margins = margins_of(table, weight="w")
    table.loc[[3, 4], "p_a"] = np.nan
    result = distcal.calibrate(table, None, "w", margins=margins, on_bad_row="skip", method="rake")
    assert result.converged
    assert result.q.isna().any(axis=1).sum() == 2
    moved = result.table.query("w == 0").dropna()
    np.testing.assert_allclose(moved[Q].sum(axis=1), 1)
    assert np.abs(moved[Q].to_numpy() - moved[P].to_numpy()).max() > 0.01


def test_levels_match_as_people_spell_them(table):
    margins = margins_of(table, "county", "precinct")
    expected = distcal.calibrate(table, margins=margins).q
    margins["precinct"]["precinct"] = "0" + margins["precinct"].precinct.astype(str)
    margins["precinct"]["class"] = margins["precinct"]["class"].str.upper()
    margins["county"]["county"] = margins["county"].county.replace("Brown", "DO\u00d1A ANA")
    spellings = np.resize(["Do\u00f1a Ana", "Don\u0303a  Ana"], len(table))
    table["county"] = np.where(table.county == "Brown", spellings, table.county)
    np.testing.assert_allclose(distcal.calibrate(table, margins=margins).q, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give --targets, --margin or --margins"),
        ("--margin age.csv", "must be COLS=FILE"),
        ("--margin age=age.csv --by county", "--by names the strata of --targets"),
        ("--margin agee=age.csv", "no column 'agee'"),
        ("--margin sex=age.csv", "Give it the header sex,class,total"),
        ("--margins age.csv", "variable,level,class,total"),
        ("--margin age=age.csv --margin sex=other.csv", "Give every margin the same classes"),
        ("--margin age=age.csv --summary age.csv --overwrite", "age.csv"),
    ],
)
def test_bad_flags(cli, table, tmp_path, flags, words):
    saved(tmp_path, table, *NAMES)
    sums(table, "sex").replace("c", "other").to_csv("other.csv", index=False)
    ran = cli(f"run in.parquet --output out.parquet {flags}")
    assert (ran.status, words in ran.err) == (2, True), ran.err


def test_too_many_cells_are_refused(table, monkeypatch):
    monkeypatch.setattr("distcal.tables.formats.caps.STRATA", 11)
    assert "more than the limit of 11 cells" in refusal(table, margins=margins_of(table))


def test_verify_and_evaluate_hold_a_table_to_each_margin(cli, table, tmp_path):
    flags = saved(tmp_path, table, *NAMES)
    assert cli(f"run in.parquet {flags} --output all.parquet").status == 0
    assert cli("run in.parquet --margin county=county.csv --output one.parquet").status == 0
    assert cli(f"verify all.parquet {flags}").status == 0
    broken = cli(f"verify one.parquet {flags}")
    assert broken.status == 1
    assert "shares miss age.csv" in broken.out
    assert "shares miss county.csv" not in broken.out

    found = distcal.evaluate("one.parquet", margin=flags.replace("--margin", "").split())
    age = sums(table, "age")
    misses = (sums(pd.read_parquet("one.parquet"), "age", "q_").total - age.total).abs()
    worst = (misses / age.groupby("age").total.transform("sum")).max()
    errors = [own["max_share_error"]["q_"] for own in found.margin_errors]
    assert errors[:2] == pytest.approx([0, worst], abs=1e-8)
    assert found.sets["q_"].max_share_error == max(errors)


def test_reuse_dry_run_checkpoints_and_tradeoff_know_margins(cli, table, tmp_path):
    flags = saved(tmp_path, table, "age", "sex")
    job = f"run in.parquet {flags} --output out.parquet --checkpoint state --reuse --overwrite"
    assert "6 strata" in cli(f"{job} --dry-run").out
    assert "Reused" not in cli(job).out
    assert "Reused" in cli(f"{job} --report page.html").out
    assert "age.csv" in (tmp_path / "page.html").read_text("utf-8")
    traded(traded(sums(table, "sex"), "f", 2), "m", -2).to_csv("sex.csv", index=False)
    assert "differs in: the targets" in cli(job).err
    assert "Reused" not in cli(job.replace("state", "other")).out
    tried = cli(f"tradeoff in.parquet {flags} --try-slack none --try-penalty none --try-bands 3")
    assert (tried.status, "are within cells" in " ".join(tried.out.split())) == (0, True)


def test_a_cluster_gives_the_bytes_that_one_process_does(client):
    table = voters(4000)
    job = {"margins": margins_of(table), "partition_rows": 700, "distance": "kl", "bands": 3}
    here, there = (distcal.calibrate(table, client=own, **job) for own in (None, client))
    assert (there.engine, there.converged) == ("dask", True)
    assert_met(there.table, job["margins"])
    np.testing.assert_array_equal(here.q, there.q)


def test_the_general_social_survey(shared):
    table, names = (
        pd.read_parquet(shared / "data/gss_margins.parquet"),
        ["year", "age", "sex", "race"],
    )
    margins = {name: shared / f"data/gss_margins.targets_by_{name}.csv" for name in names}
    truth = pd.get_dummies(table.label).to_numpy()
    for options, brier in ({"method": "rake"}, 0.6220), ({"order": "strict"}, 0.6233):
        result = distcal.calibrate(table, margins=margins, **options)
        assert (result.status, len(result.strata)) == ("converged", 406)
        found = ((result.q.to_numpy() - truth) ** 2).sum(axis=1).mean()
        assert found == pytest.approx(brier, abs=1e-4)
