import numpy as np
import ot
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import oracles, samples
from tests.samples import SHARES


@pytest.mark.parametrize("scale", [1.0, 6.0])
@pytest.mark.parametrize("partition_rows", [None, 70])
def test_raking_matches_sinkhorn_and_counts_the_order_that_it_breaks(scale, partition_rows):
    p, w = samples.softmax(200, scale=scale), samples.weights(200)
    result = distcal.calibrate(p, SHARES, w, method="rake", partition_rows=partition_rows)
    plan = ot.sinkhorn(w, SHARES * w.sum(), -np.log(p), 1, numItermax=50_000, stopThr=1e-12)
    assert_allclose(result.q, plan / w[:, None], atol=1e-7)
    assert (result.status, result.solver, result.gap) == ("converged", "rake", None)
    assert result.order_promise == "none"
    assert result.order_violations == oracles.violations(p, result.q, "free") > 0


def test_a_total_of_zero_is_met_exactly():
    result = distcal.calibrate(samples.softmax(50), [0, 0.2, 0.3, 0.5], method="rake")
    assert result.converged
    assert not result.q[:, 0].any()


@pytest.mark.parametrize("totals", [[0.1, 0.9], [0, 1]])
def test_totals_that_zeros_rule_out_are_not_called_met(totals):
    with pytest.warns(distcal.CalibrationWarning, match="out of its reach"):
        result = distcal.calibrate([[1, 0], [0.5, 0.5]], totals, method="rake", min_spread=0)
    assert result.status == "iteration_limit"


def test_the_command_rakes_each_stratum_and_verifies(cli, table, tmp_path):
    table.assign(g=[1, 2] * 30).to_parquet("in.parquet")
    lines = [f"{g},{c},{t}" for g in (1, 2) for c, t in zip("abcd", SHARES, strict=True)]
    (tmp_path / "targets.csv").write_text("\n".join(["g,class,total", *lines]))
    shared = "--targets targets.csv --by g --weight w --method rake"
    outcome = cli(f"run in.parquet --output out --checkpoint saved {shared}")
    assert (outcome.status, "not promised" in outcome.out) == (0, True)
    assert distcal.Summary.read("out/_summary.json").lower_bound is None
    assert cli(f"verify out {shared}").status == 0


def test_a_class_that_the_scores_all_but_rule_out_is_reached():
    assert distcal.calibrate([[1, 1e-140], [1, 1e-150]], [1, 1], method="rake").converged


def test_a_weightless_row_with_no_wanted_class_keeps_its_scores():
    p = [[0.5, 0.5, 0], [0.3, 0.7, 0], [0, 0, 1]]
    result = distcal.calibrate(p, [0.5, 0.5, 0], [1, 1, 0], method="rake")
    assert (result.status, result.q[2].tolist()) == ("converged", [0, 0, 1])


def test_the_iteration_limit_is_not_blamed_on_zeros():
    with pytest.warns(distcal.CalibrationWarning, match="Raise --max-iter"):
        distcal.calibrate(samples.softmax(50), SHARES, method="rake", max_iter=1)
