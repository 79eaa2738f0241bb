"""The report of `weights`, in a browser."""

import pytest

import distcal
from tests import surveys
from tests.browser import chromium, visit

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("weights"), surveys.survey(600).replace("f", HOSTILE)
    margins = surveys.margins_of(table, ["age", "sex"], ["income"], by=["region"], pull=0.2)
    job = {"weight": "w", "by": "region", "bounds": (0.8, 2.6), "method": "raking"}
    found = distcal.weights(table, margins, report=folder / "met.html", **job)
    distcal.weights(table, {"sex": table["sex"].value_counts()}, report=folder / "even.html")
    with pytest.warns(distcal.CalibrationWarning):
        distcal.weights(
            table, {"income": 1.0}, weight="w", method="linear", report=folder / "negative.html"
        )
    with chromium() as browser:
        visits = {path.stem: visit(browser, path) for path in folder.iterdir()}
        yield visits, found.attrs["distcal"]


def test_it_shows_the_summary_s_figures_and_keeps_text_as_text(pages):
    visits, summary = pages
    page = visits["met"].page
    assert page.inner_text("h1") == "The weights meet every margin"
    assert f"{summary['design_effect']:.3f}" in page.inner_text(".tiles")
    assert f"{summary['rows_at_bounds']['low']} rows are at the lower" in page.inner_text(
        "#factors"
    )
    assert page.locator("#levels tbody tr").count() == 3 * (4 + 2 + 1)
    assert page.locator("#strata tbody tr").count() == 3
    assert HOSTILE in page.inner_text("#drivers")
    assert "negative" in visits["negative"].page.inner_text(".verdict.bad h1")


@pytest.mark.parametrize("name", ["met", "even", "negative"])
def test_it_fetches_nothing_draws_its_histogram_and_fits_a_phone(pages, name):
    seen = pages[0][name]
    assert seen.trouble == []
    assert seen.page.locator("#factors .band").bounding_box()["height"] > 100
    seen.page.set_viewport_size({"width": 375, "height": 700})
    assert seen.page.evaluate("document.documentElement.scrollWidth") <= 375
