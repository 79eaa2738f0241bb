"""Totals whose unit could be misread get the right one, or a refusal that says how to settle it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distcal
from tests import samples

SAMPLE = pd.DataFrame({"sex": [*"ffmm"], "age": [*"abca"], "w": 10.0, "x": [1, 2, 3, 6]})


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="totals.csv"):
    Path(name).write_text(text)
    return name


def weighted(lines, header="variable,level,total", table=SAMPLE, **options):
    return distcal.weights(table, saved(f"{header}\n{lines}\n"), **options)


def population(*arguments, **options):
    return weighted(*arguments, **options)["calibrated_weight"].sum()


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize(
    ("f", "m", "size"),
    [("1,200", "1,300", 2500), ("620,000", "380,000", 1e6), ("620,500", "379,600", 1_000_100)],
)
def test_commas_between_thousands(f, m, size, weight):
    assert population(f'sex,f,"{f}"\nsex,m,"{m}"', weight=weight) == pytest.approx(size)


def test_thousands_are_not_taken_for_the_size_of_the_sample():
    table = pd.DataFrame({"sex": [*"fm"] * 500})
    assert population('sex,f,"620,000"\nsex,m,"380,000"', table=table) == pytest.approx(1e6)


@pytest.mark.parametrize(
    ("lines", "header", "large", "small"),
    [
        ("sex,f,1.200\nsex,m,1.300", "variable,level,total", 2500, 2.5),
        ("sex;f;1,200\nsex;m;1,300", "variable;level;total", 2500, 2.5),
        ('sex,f,"52,125"\nsex,m,"47,875"', "variable,level,total", 100_000, 4),
    ],
)
def test_both_readings_are_named_and_each_remedy_works(lines, header, large, small):
    with pytest.raises(distcal.InputError, match=r"If it is \d+, add --decimal '(.)'") as raised:
        population(lines, header)
    marks = [own[1] for own in str(raised.value).split("--decimal ")[1:]]
    assert [population(lines, header, decimal=m) for m in marks] == pytest.approx([large, small])


def test_three_decimals_that_a_program_wrote():
    assert population("sex,f,52.125\nsex,m,47.875", weight="w") == pytest.approx(40)
    assert population("sex,f,21.125\nsex,m,18.875", weight="w") == pytest.approx(40)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('class,total\na,"620,000"\nb,"380,000"\n', {}),
        ('class,total\na,"620,000"\nb,\n', {}),
        ('total\n"620,000"\n', {"score": "a"}),
    ],
)
def test_thousands_in_a_run(text, options):
    table = samples.frame(samples.softmax(8, 2)).assign(w=125_000)
    found = distcal.calibrate(table, saved(text), "w", **options)
    assert found.totals_after["a"] == pytest.approx(620_000)


def test_a_point_between_thousands_is_not_rescaled_as_a_fraction():
    table = samples.frame(samples.softmax(8, 2))
    with pytest.raises(distcal.InputError, match="If it is 1200"):
        distcal.calibrate(table, saved("class,total\na,1.200\nb,950\n"), rescale_targets=True)


@pytest.mark.parametrize(
    "lines",
    [
        "age,a,33.3\nage,b,33.3\nage,c,33.3",
        "sex,f,51.0\nsex,m,48.9",
        "age,a,33.3\nage,b,33.3\nage,c,33.3\nsex,f,51.0\nsex,m,48.9",
    ],
)
def test_rounded_percentages_with_no_sign(lines):
    assert population(lines, weight="w") == pytest.approx(40)


def test_percentages_with_a_slip_are_not_taken_for_a_population():
    with pytest.raises(distcal.InputError, match=r"counts or shares: they sum to 97\.5"):
        population("sex,f,51.0\nsex,m,46.5")
    assert population("sex,f,51.0\nsex,m,46.5", "variable,level,count") == pytest.approx(97.5)


def test_counts_that_sum_to_100():
    found = weighted("sex,f,60\nsex,m,40", weight="w")
    assert found["calibrated_weight"].sum() == pytest.approx(40)
    assert found.attrs["distcal"]["warning_codes"] == ["units_assumed", "thin_levels"]
    found = weighted("sex,f,60\nsex,m,40", "variable,level,count", weight="w")
    assert found["calibrated_weight"].tolist() == pytest.approx([30, 30, 20, 20])
    assert found.attrs["distcal"]["warning_codes"] == ["thin_levels"]
    counted = pd.Series([*"f" * 60, *"m" * 40]).value_counts()
    assert distcal.weights(SAMPLE, {"sex": counted})["calibrated_weight"].sum() == pytest.approx(
        100
    )


@pytest.mark.parametrize("sign", ["%", ""])
def test_a_bare_figure_and_a_blank_beside_a_margin_of_shares(sign):
    ages = f"age,a,50{sign}\nage,b,25{sign}\nage,c,25{sign}"
    with pytest.raises(distcal.InputError, match="51 has no %"):
        population(f"{ages}\nsex,f,51\nsex,m,", weight="w")
    found = weighted(f"{ages}\nsex,f,51%\nsex,m,", weight="w")
    assert found.groupby("sex")["calibrated_weight"].sum().tolist() == pytest.approx([20.4, 19.6])


@pytest.mark.parametrize("first", ["52%,48%", "52,48", "0.52,0.48", "52%,"])
def test_a_bare_figure_and_a_blank_below_shares_in_a_run(first):
    table = samples.frame(samples.softmax(400, 2)).assign(g=["x", "y"] * 200)
    with pytest.raises(distcal.InputError, match="g='y', 45 has no %"):
        distcal.calibrate(table, saved(f"g,a,b\nx,{first}\ny,45,\n"), by="g")
    found = distcal.calibrate(table, saved(f"g,a,b\nx,{first}\ny,45%,\n"), by="g")
    assert found.q["q_a"][1::2].mean() == pytest.approx(0.45)


def test_a_bare_figure_beside_another_margin_of_shares_in_a_run():
    table = samples.frame(samples.softmax(400, 2)).assign(g=["x", "y"] * 200)
    lines = "x,a,45\nx,b,\ny,a,\ny,b,\n"
    job = {"totals": {"a": 0.4, "b": 0.6}, "margins": {"g": "g.csv"}}
    saved(f"g,class,total\n{lines}", "g.csv")
    with pytest.raises(distcal.InputError, match="45 has no %"):
        distcal.calibrate(table, **job)
    saved(f"g,class,count\n{lines}", "g.csv")
    assert distcal.calibrate(table, **job).q["q_a"][::2].sum() == pytest.approx(45)


@pytest.mark.parametrize("method", ["raking", "linear"])
@pytest.mark.parametrize("more", ["", "\nsex,f,0.4\nsex,m,"])
def test_a_mean_keeps_the_sum_of_the_weights(method, more):
    found = weighted(f"x,,4{more}", "variable,level,share", weight="w", method=method)
    weights = found["calibrated_weight"]
    assert (np.average(found["x"], weights=weights), weights.sum()) == pytest.approx((4, 40))
