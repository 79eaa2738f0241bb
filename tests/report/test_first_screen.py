"""A run's first screen, for a reader who is not a statistician."""

import re

import numpy as np
import pandas as pd
import pytest

import distcal
from distcal.report import charts
from distcal.report.places import Places
from tests import margins, samples
from tests.browser import chromium, visit
from tests.report.test_pages import run_page, words

PRECINCTS = 2_000


@pytest.fixture(scope="module")
def election(tmp_path_factory):
    """The folder of a run with something of every kind to tell, and its output."""
    folder, rng = tmp_path_factory.mktemp("election"), np.random.default_rng(0)
    precinct = [f"Ward {k % PRECINCTS}" for k in range(5 * PRECINCTS)]
    table = samples.frame(samples.softmax(len(precinct), 3)).assign(precinct=precinct)
    table.loc[0, "p_a"] = np.nan
    table.to_parquet(folder / "in.parquet")
    votes = pd.DataFrame(rng.integers(200, 400, (PRECINCTS, 3)), precinct[:PRECINCTS], [*"abc"])
    votes.loc["Ward 7"], votes.loc["ABSENTEE"] = 0, [700, 500, 34]
    votes.rename_axis("precinct").to_csv(folder / "votes.csv")
    options = {"unmatched_targets": "drop", "missing_strata": "free", "on_bad_row": "skip"}
    options |= {"by": "precinct", "rescale_targets": True, "method": "rake", "assign": "party"}
    paths = (folder / name for name in ("in.parquet", "votes.csv", "out.parquet"))
    distcal.run(*paths, report=folder / "page.html", **options)
    return folder, pd.read_parquet(folder / "out.parquet").dropna()


def test_it_says_what_was_asked_met_kept_and_left_out(election):
    said = words((election[0] / "page.html").read_text("utf-8"), "verdict")
    for sentence in (
        "The totals are met, but for those that were left out.",
        "of a, b and c in 9,999 rows, so that they add up to the known totals for each precinct.",
        "one class, in the column party.",
        "Yes, but for the changes below.",
        "All rows kept no promised order",
        "which have no result: 1.",
        "1,234 of the counts in",
        "no figures for 5 rows in 1 place. They were left as they were.",
        "their proportions were used.",
    ):
        assert sentence in said
    assert not re.search(r"--\w|strat|cell|spread|\bKL\b|rak|converge|margin|\de-", said)


def test_it_names_the_ten_places_that_moved_most(election):
    folder, table = election
    means = table.groupby("precinct")[margins.P + margins.Q].mean()
    moves = np.abs(means[margins.Q].to_numpy() - means[margins.P]).max(axis=1)
    said = words((folder / "page.html").read_text("utf-8"), "verdict")
    assert re.findall(r"Ward \d+", said) == list(moves.nlargest(10).index)


def test_it_fits_a_screen_a_phone_and_a_printed_page(election):
    path = election[0] / "page.html"
    assert path.stat().st_size < 200_000
    with chromium() as browser:
        seen = visit(browser, path)
        page = seen.page

        def edge(selector, side):
            script = f"all => Math.max(...all.map(one => one.getBoundingClientRect().{side}))"
            return page.eval_on_selector_all(selector, script)

        assert edge("#verdict", "bottom") < 720
        assert page.locator("#places .cloud").count() == 3
        assert page.locator("#places .cloud").first.bounding_box()["width"] > 100
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert edge("#verdict *, #places svg", "right") <= 360

        page.emulate_media(media="print")
        page.set_viewport_size({"width": 718, "height": 1047})  # A4, less margins of 1 cm
        assert edge("table, svg", "right") <= 718
        assert edge("#verdict", "bottom") < 1047
        assert page.pdf().startswith(b"%PDF")
        assert seen.trouble == []


def test_a_chart_is_bounded_however_many_places_there_are():
    before, target = np.random.default_rng(0).random((2, 200_000, 1))
    plot = charts.against_target(Places(["s"], [], ["a"], before, before, target, target), 0)
    assert 12 * len(plot.paths[0][0]) < 1_000_000  # A page has at most 12.


def test_a_dot_lies_at_its_place_s_share_and_target():
    before, target = np.array([[[0.2], [0.9]], [[0.6], [0.1]]])
    plot = charts.against_target(Places(["s"], [], ["a"], before, before, before, target), 0)
    dots = np.array(re.findall(r"M(\d+) (\d+)", plot.paths[0][0]), float)
    assert np.abs(dots.T - [plot.xs([0.2, 0.9]), plot.ys([0.6, 0.1])]).max() <= 0.5


def test_draws_are_averaged_in_the_finest_margin_s_places(tmp_path):
    cells = margins.voters(90)
    draws = pd.concat([cells.assign(draw=k) for k in range(3)])
    draws.to_parquet(tmp_path / "in.parquet")
    given = {name: margins.sums(cells, name) for name in ("sex", "age")}
    page = run_page(tmp_path / "in.parquet", None, margins=given, each="draw", method="rake")
    said = words(page, "verdict")
    assert "for each sex and each age. Do that for each draw." in said
    assert re.findall(r"65\+ (\d+) ", said) == [str((cells.age == "65+").sum())]
