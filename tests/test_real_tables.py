"""Real tables from a `shared` folder beside the checkout, judged by its independent checker."""

import subprocess
import sys

import pandas as pd
import pytest

import distcal

TABLES = [
    "cifar10_vgg16",
    "crash_injury",
    "crash_injury_forest",
    "gss_party",
    "newsgroups",
    "nhanes_health",
]


def run_and_check(shared, name, source, output, tol=None, **options):
    by = options.get("by")
    targets = shared / "data" / f"{name}.targets{'_by_stratum' if by else ''}.csv"
    weight = "weight" if "weight" in pd.read_parquet(source) else None
    summary = distcal.run(source, targets, output, weight=weight, order="strict", **options)
    assert summary.converged
    given = {"weight": weight, "by": by, "tol": tol}
    flags = [f"--{flag}={value}" for flag, value in given.items() if value]
    subprocess.run(
        [sys.executable, shared / "check_output.py", output, targets, *flags], check=True
    )
    return summary


@pytest.mark.parametrize("name", TABLES)
def test_as_given_and_rounded_to_two_decimals(shared, tmp_path, name):
    source = shared / "data" / f"{name}.parquet"
    table = pd.read_parquet(source)
    scores = table.filter(regex="^p_")
    tol = "1e-6" if (scores.dtypes == "float32").any() else None
    exact = run_and_check(shared, name, source, tmp_path / "exact.parquet", tol)

    table.assign(**scores.round(2)).to_parquet(tmp_path / "in.parquet")
    rounded = run_and_check(shared, name, tmp_path / "in.parquet", tmp_path / "rounded.parquet")
    assert rounded.order_source == "input"
    assert rounded.spread_kept >= exact.spread_kept - 0.02


def test_dykstra_across_partitions(shared, tmp_path, client):
    source = shared / "data" / "gss_party.parquet"
    options = {"client": client, "solver": "dykstra", "partition_rows": 12_000}
    summary = run_and_check(shared, "gss_party", source, tmp_path / "out", **options)
    assert (summary.engine, summary.partitions) == ("dask", 4)


@pytest.mark.parametrize(
    "name", ["crash_injury", "crash_injury_forest", "gss_party", "nhanes_health"]
)
def test_by_stratum(shared, tmp_path, name):
    source = shared / "data" / f"{name}.parquet"
    summary = run_and_check(shared, name, source, tmp_path / "out", by="stratum")
    assert len(summary.strata) == pd.read_parquet(source)["stratum"].nunique()


@pytest.mark.parametrize(
    ("name", "options", "least_spread"),
    [
        ("cifar10_vgg16", {"bands": 100}, 0.95),  # float32 noise is wider than its low bands
        ("crash_injury", {"bands": 100}, 0.45),
        ("crash_injury", {"bands": 10}, 0.85),
        ("crash_injury_forest", {"bands": 100, "by": "stratum"}, 0.28),
        ("nhanes_health", {"slack": 1e-4}, 0.85),
        ("nhanes_health", {"penalty": 0.1}, 0.95),
    ],
)
def test_relaxed_order(shared, tmp_path, name, options, least_spread):
    source = shared / "data" / f"{name}.parquet"
    targets = source.with_suffix(f".targets{'_by_stratum' * ('by' in options)}.csv")
    options["weight"] = "weight" if "weight" in pd.read_parquet(source) else None
    summary = distcal.run(source, targets, tmp_path / "out", distance="euclidean", **options)
    assert summary.converged
    assert summary.spread_kept >= least_spread
    assert distcal.verify(tmp_path / "out", targets, **options).holds


@pytest.mark.parametrize("name", [*TABLES, "gss_margins"])
def test_ten_bands_under_kl_score_as_well_as_raking(shared, tmp_path, name):
    source, targets = (shared / "data" / f"{name}.{end}" for end in ("parquet", "targets.csv"))
    weight = "weight" if "weight" in pd.read_parquet(source) else None

    def scores(output, **options):
        assert distcal.run(source, targets, tmp_path / output, weight=weight, **options).converged
        return distcal.evaluate(tmp_path / output, label="label", weight=weight, ranks=False).sets[
            "q_"
        ]

    banded, raked = scores("kl", distance="kl", bands=10), scores("raked", method="rake")
    assert banded.brier <= 1.02 * raked.brier
    assert banded.nll <= 1.02 * raked.nll


@pytest.mark.parametrize("name", ["nhanes_health", "crash_injury", "gss_party"])
def test_strict_order_and_a_hundred_bands_under_kl(shared, tmp_path, name):
    source = shared / "data" / f"{name}.parquet"
    run_and_check(shared, name, source, tmp_path / "strict", distance="kl")
    weight = "weight" if "weight" in pd.read_parquet(source) else None
    job = source, source.with_suffix(".targets.csv"), tmp_path / "bands"
    assert distcal.run(*job, weight=weight, distance="kl", bands=100).converged
