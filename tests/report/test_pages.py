"""The pages: what they say, that they stay small, and how they behave in a real browser."""

import html
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distcal
from distcal import InputError, Progress
from distcal.api.evaluate import evaluate
from distcal.api.tradeoff import tradeoff
from distcal.metrics.tally import MeasureSettings, Tally
from distcal.probabilities.reporting import Reporter
from distcal.probabilities.request import TotalsRequest
from distcal.progress import ignore
from distcal.report import charts, verdicts, wording
from distcal.report.comparison import Comparison
from distcal.totals.arguments import TotalsArguments
from tests import samples
from tests.api.test_tradeoff import write
from tests.browser import chromium, visit
from tests.metrics.test_measures import as_rows

AWKWARD = [
    "<script>alert(1)</script>",
    '"><img src=x.png>',
    "{{ 7*7 }} &amp; é",
    "</svg>" + "W" * 300,
]


def run_page(table, targets, label=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.html"
        distcal.run(table, targets, Path(folder) / "out", report=page, label=label, **options)
        return page.read_text(encoding="utf-8")


def words(page, section):
    markup = re.search(f'<section id="{section}">(.*?)</section>', page, re.S)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


@pytest.mark.parametrize(
    ("options", "verdict", "promise", "states"),
    [
        (
            {"order": "strict"},
            "All rows kept strict order",
            "no row overtakes",
            "HHHH",
        ),
        (
            {"distance": "euclidean", "bands": 5},
            "order between 5 bands",
            "Order within a band is free",
            "HHHH",
        ),
        ({"slack": 0.01}, "slips of up to 0.01", "Such falls add up", "HHHH"),
        ({"penalty": 0.1}, "no promised order", "Reversals only cost more", "HH-H"),
        ({"method": "rake"}, "All rows kept no promised order", "No bound", "HH--"),
        ({"distance": "kl", "bands": 5}, "minimised KL", "more KL divergence than", "HHHH"),
        (
            {"on_flatten": "rake", "min_spread": 0.9},
            "no promised order",
            "Raking ignores it",
            "HH--",
        ),
        ({"solver": "admm", "max_iter": 3}, "stopped before", "gap of", "HHHX"),
        ({"solver": "dykstra", "max_iter": 3}, "No table was written", "Not certified", "XXHX"),
        ({"order": "strict", "min_spread": 0.9}, "too flat to use", "no row overtakes", "HHHH"),
    ],
)
def test_a_runs_page_says_what_was_and_was_not_promised(
    tmp_path, options, verdict, promise, states
):
    write(tmp_path, 100)
    page = run_page(tmp_path / "t.parquet", tmp_path / "targets.csv", **options)
    assert verdict in words(page, "verdict") + words(page, "figures")
    assert promise in words(page, "guarantees")
    found = re.findall("Holds|Not met|Not promised", words(page, "guarantees"))
    assert "".join({"Holds": "H", "Not met": "X", "Not promised": "-"}[s] for s in found) == states
    assert 'id="reliability"' not in page
    sweeps = 2 if options.get("solver") == "admm" else 3  # ADMM keeps one for its last phase.
    assert (f"stopped after {sweeps} sweeps" in words(page, "convergence")) == (
        "max_iter" in options
    )


def test_raked_strata_are_named_and_the_others_keep_their_promise(cli):
    samples.frame(samples.softmax(600, 3)).assign(s=["x", "y", "z"] * 200).to_parquet("t.parquet")
    Path("by.csv").write_text("s,a,b,c\nx,30,35,35\ny,57,0,43\nz,35,35,30\n")
    job = "--targets by.csv --by s --on-flatten rake"
    out = cli(f"run t.parquet {job} --min-spread 0.5 --output out --report page.html").out
    assert "order        strict for 66.7% of the rows: 0 values out of order\n" in out
    assert "not promised for 33.3% of the rows" in out
    assert "as --on-flatten asks: in stratum s='y'" in out
    page = Path("page.html").read_text("utf-8")
    assert re.search(
        "66.7% of the rows kept strict.*33.3% of the rows kept no", words(page, "verdict")
    )
    assert "1 of 3 strata keep a weaker order" in words(page, "relaxed")
    assert "Why y 200 None: raked" in words(page, "relaxed")
    assert "0 values out of order. ✓ Holds Order, 33.3% of rows Nothing." in words(
        page, "guarantees"
    )
    assert "solver, rake" not in words(page, "convergence")
    verified = cli(f"verify out {job}")
    assert (verified.status, "not promised for 33.3% of the rows" in verified.out) == (0, True)


@pytest.mark.parametrize("names", [(0, 1), ("no", "Yes"), (False, True)])
def test_a_single_score_has_a_page_and_an_evaluation(cli, names):
    p = np.append(samples.softmax(99, 2)[:, 0], 0)
    y = (p > np.random.default_rng(0).random(100)).astype(int)
    pd.DataFrame({"turnout": p, "y": np.array(names)[y]}).to_csv("t.csv", index=False)
    Path("share.csv").write_text("share\n0.4\n")
    job = "--score turnout --targets share.csv --label y"
    out = cli(f"run t.csv {job} --output out.csv --report page.html").out
    assert "KL divergence; no score of 0 rose" in out
    brier = 2 * np.mean((pd.read_csv("out.csv").q_turnout - y) ** 2)
    assert f"Brier score is {brier:.4f}" in words(Path("page.html").read_text("utf-8"), "figures")
    for tables in "out.csv", "t.csv out.csv":
        assert f"{brier:.4f}" in cli(f"evaluate {tables} {job} --report e.html --overwrite").out
    assert f"{brier:.4f}" in cli("evaluate out.csv --score turnout --label y").out
    pd.read_csv("out.csv")[::-1].to_csv("reversed.csv", index=False)
    assert "other scores" in cli(f"evaluate t.csv reversed.csv {job}").err


def test_closing_lines_under_kl_speak_of_the_divergence_and_count_zeros(cli):
    pd.DataFrame({"a": [0, 0.5, 0.6], "b": [0.5, 0.2, 0.3], "c": [0.5, 0.3, 0.1]}).to_csv("t.csv")
    Path("totals.csv").write_text("class,total\na,2.4\nb,0.3\nc,0.3\n")
    out = cli("run t.csv --targets totals.csv --distance kl --output out --report page.html").out
    page = Path("page.html").read_text("utf-8")
    for text in out, words(page, "figures") + words(page, "guarantees"):
        assert "1 score of 0 rose" in text
        assert "KL divergence" in text
        assert not re.search("further|that move|squared distance", text)


def test_a_page_made_on_workers_shows_what_one_made_here_does(tmp_path, client):
    write(tmp_path, 400)
    given = (tmp_path / "t.parquet", samples.write_targets(tmp_path / "targets.csv"), "y")
    here = run_page(*given, gap=0.9)
    there = run_page(*given, gap=0.9, client=client, partition_rows=150)
    for section in "totals", "spread", "reliability":
        assert words(here, section) == words(there, section)


def test_a_bad_label_is_refused_before_the_solve(tmp_path):
    write(tmp_path, 50)
    request = TotalsRequest.with_targets(
        tmp_path / "t.parquet", TotalsArguments(tmp_path / "targets.csv"), {}
    )
    with request.matched(ignore) as job, pytest.raises(InputError, match="row 1: s is 0"):
        Reporter(ignore, "s").check(job)


def test_the_trace_is_thinned_evenly_and_every_event_is_passed_on():
    seen = []
    reporter = Reporter(seen.append)
    for sweeps in [*range(1, 50), *range(1, 20_001)]:
        reporter(Progress("solving", sweeps, 1 / sweeps))
    kept = [step.sweeps for step in reporter._trace]
    assert (len(seen), kept[0], kept[-1]) == (20_049, 1, 20_000)
    assert len(kept) < 210
    assert 0 < np.diff(kept).min() <= np.diff(kept).max() < 500


def test_a_page_is_bounded_in_rows_classes_and_strata(tmp_path):
    def size(rows, classes, strata):
        names = [f"c{j}" for j in range(classes)]
        frame = pd.DataFrame(samples.softmax(rows, classes, scale=4), columns=names)
        index = np.arange(rows)
        frame.assign(y=np.array(names)[index % classes], s=index % strata).to_parquet(path)
        totals = {s: dict.fromkeys(names, 1 / classes) for s in range(strata)}
        return len(run_page(path, totals, "y", by="s", gap=1).encode())

    path = tmp_path / "t.parquet"
    small, large = size(4_000, 13, 11), size(20_000, 40, 50)
    assert large < 1.15 * small
    assert large < 200_000


def test_a_sampled_or_empty_evaluation_has_a_page(cli, tmp_path):
    frame, _, _ = write(tmp_path, 1_500)
    evaluate("t.parquet", report="alone.html")
    assert "no other columns" in words(Path("alone.html").read_text("utf-8"), "verdict")
    frame.assign(**{f"q_{c}": frame[f"p_{c}"] for c in samples.CLASSES}).to_parquet("t.parquet")
    evaluate("t.parquet", label="y", sample_rows=1_000, report="sample.html")
    page = Path("sample.html").read_text("utf-8")
    assert "reverses no pair in the sample" in words(page, "verdict")
    assert "±" in words(page, "spread")


def two_classes(first, labels):
    p, wanted = np.column_stack([first, np.subtract(1, first)]), MeasureSettings()
    tally = Tally.of(as_rows(p, p, np.array(labels), np.ones(len(p))), 0, wanted)
    return Comparison.of(["a", "b"], ["p_", "q_"], tally, wanted, None)


def test_a_reliability_line_does_not_cross_thin_or_empty_bins():
    def lines(first):
        plot = charts.reliability(two_classes(first, [0] * len(first)), 0)
        return sum(style == "line thin s0" for _, style in plot.paths)

    assert lines([0.01, 0.99]) == lines([0.01, 0.15] * 100 + [0.1]) == 0
    assert lines([0.01, 0.1, 0.9, 0.99]) == 2


def test_a_tiny_probability_is_not_called_zero():
    assert "under 2.2e-16 in 1 row (p_)" in two_classes([1e-20, 0.5], [0, 1]).caveats()[0]


def choice(order, spread, setting=None, pairs=1.0):
    figures = {"spread_kept": spread, "pairs_kept": pairs}
    return {"order": order, "setting": setting, "status": "converged", **figures}


@pytest.mark.parametrize(
    ("strict", "raked", "price"),
    [
        (0.3, 0.9, "has a high price"),
        (0.8, 1.0, "has a price"),
        (0.98, 1.4, "costs little"),
        (0.5, 0.5, "loses little"),
    ],
)
def test_the_price_of_strict_order_is_what_another_choice_would_keep(strict, raked, price):
    verdict = verdicts.tradeoff_verdict([choice("strict", strict), choice("rake", raked)])
    assert verdict.headline.startswith(f"Strict order {price}")


def test_the_frontier_joins_settings_in_their_order():
    choices = [choice("slack", 0.8, 1, 0.98), choice("slack", 1, 3), choice("slack", 0.9, 2, 0.96)]
    plot = charts.frontier(choices, "spread_kept", "", ".0%")
    heights = list(map(float, plot.paths[0][0].split()[1::2]))
    assert heights[:3] == plot.ys([0.8, 0.9, 1])


def test_nearly_all_is_not_written_as_all():
    shares = [0, 1e-7, 0.5, 0.99999, 1]
    assert list(map(wording.percent, shares)) == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """One of each, with markup for names."""
    folder = tmp_path_factory.mktemp("pages")
    p, index, table = samples.softmax(120), np.arange(120), folder / "<b>t&.parquet"
    names = np.array(AWKWARD)
    frame = pd.DataFrame(p, columns=[f"p_{name}" for name in AWKWARD])
    frame = frame.assign(y=names[p.argmax(axis=1)], **{"<i>s": names[index % 2]})
    frame.to_parquet(table)
    totals = dict(zip(AWKWARD, samples.SHARES, strict=True))
    by = {"targets": dict.fromkeys(AWKWARD[:2], totals), "by": "<i>s", "label": "y"}
    (folder / "run.html").write_text(run_page(table, totals, "y", solver="admm"), "utf-8")
    (folder / "strata.html").write_text(run_page(table, **by, order="strict"), "utf-8")
    (folder / "relaxed.html").write_text(run_page(table, **by), "utf-8")
    tradeoff(
        table, totals, label="y", try_slack=[], try_penalty=[], report=folder / "tradeoff.html"
    )
    frame.assign(**{f"<u>{name}": 0.25 for name in AWKWARD}).to_parquet(table)
    evaluate(table, **by, compare="<u>", report=folder / "evaluate.html")
    return folder


def test_pages_open_offline_in_chromium_and_names_stay_text(pages):
    shared = "totals maps spread"
    sections = {
        "run": f"verdict figures guarantees {shared} convergence reliability measures",
        "strata": f"verdict places figures guarantees {shared} convergence reliability measures",
        "relaxed": f"verdict places figures guarantees relaxed {shared} convergence reliability "
        "measures",
        "evaluate": f"verdict guarantees measures {shared} strata reliability",
        "tradeoff": "verdict guarantees choices frontier",
    }
    (pages / "noisy.html").write_text("<img src='absent.png'>")
    with chromium() as browser:
        assert visit(browser, pages / "noisy.html").trouble  # so the watch below can fail
        for name, expected in sections.items():
            seen = visit(browser, pages / f"{name}.html")
            page, text = seen.page, seen.page.inner_text("body")
            found = page.eval_on_selector_all("section", "all => all.map(one => one.id)")
            assert found == expected.split()
            assert page.locator("script, img, u, a, [src], bdi *").count() == 0
            assert "<b>t&.parquet" in text
            assert name != "evaluate" or "within strata" in page.inner_text("#verdict")
            assert name == "tradeoff" or all(awkward[:25] in text for awkward in AWKWARD)
            assert not re.search(r"\b(nan|inf|None)\b", page.inner_html("main"))
            assert page.locator("figure svg").first.bounding_box()["height"] > 150
            assert name != "run" or page.locator("#convergence .line").count() == 2
            for width in 1000, 400:
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert seen.trouble == []


def test_the_command_writes_a_report_whatever_the_status_and_for_a_reused_output(cli, table):
    job = "run in.parquet --targets targets.csv --reuse"
    assert cli(f"{job} --output flat --order strict --min-spread 1 --report flat.html").status == 4
    assert "flattened" in Path("flat.html").read_text()
    assert "--overwrite" in cli(f"{job} --output out --report flat.html").err
    assert cli(f"{job} --output out").status == 0
    for _ in range(2):
        outcome = cli(f"{job} --output out --report out.html")
        assert (outcome.status, "Reused" in outcome.out) == (0, True)
        assert "The totals are met" in Path("out.html").read_text()


def test_a_page_to_sign_off_gives_its_sources_what_got_worse_and_what_moved(cli):
    rng, p = np.random.default_rng(0), samples.softmax(3000, 3)
    table = samples.frame(p).assign(s=np.arange(3000) % 20)
    table["y"] = np.array(list("abc"))[(rng.random((3000, 1)) > p.cumsum(axis=1)).sum(axis=1)]
    table.to_parquet("t.parquet")
    shares = np.vstack([rng.dirichlet([20, 5, 20], 19), [0.8, 0.1, 0.1]])
    pd.DataFrame(shares, columns=list("abc")).rename_axis("s").to_csv("by.csv")
    job = "run t.parquet --targets by.csv --by s --order strict"
    cli(f"{job} --label y --output o.parquet --report page.html")
    page, summary = (
        Path("page.html").read_text("utf-8"),
        distcal.Summary.read("o.parquet.summary.json"),
    )
    assert f"{summary.finished_at[:10]}, " in page
    assert "Totals from <bdi>by.csv</bdi>" in page
    assert "`" in "".join(summary.warnings)
    assert "`" not in page
    assert "fits the known answers less well" in words(page, "verdict")
    verdict = words(page, "figures")
    assert re.search(r"The .*Brier score.* got worse\.", verdict)
    assert re.search(r"Its AUC went from 0\.\d+ to", verdict)
    assert "The result tells rows apart less well" in verdict
    overall = distcal.evaluate("o.parquet").sets["q_"].pairs_kept
    assert overall < 0.99
    assert re.search(f"within strata 100.0% .*whole table {overall:.1%}", verdict)
    assert f"After 19 150 a {p[19::20, 0].mean():.1%} 80.0%" in words(page, "verdict")
