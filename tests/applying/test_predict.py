"""A saved map gives the solved rows their results again, and new rows their place among them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import distcal
from distcal import InputError
from distcal.kernels.knots import COARSE_STEP
from distcal.probabilities import saving
from distcal.solvers import recovery
from tests import samples
from tests.samples import CLASSES, SHARES, frame, softmax, votes, weights
from tests.solvers.test_hard_tables import stored

pytestmark = pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")

FAR = [0.06, 0.2, 0.3, 0.44]
P, NEW = softmax(300), softmax(400, seed=1)
KL, SQUARED, QUICK = {"distance": "kl"}, {"distance": "euclidean"}, {"gap": 1e-2}
STRICT = {"order": "strict"}
APART = {"solver": "admm", "partition_rows": 100, "gap": 0.05}
TABLES = {
    "plain": (P, {}),
    "float32": (P.astype(np.float32), {}),
    "votes": (votes(300), {}),
    "rounded": (P.round(2), {}),
    "percent": ((100 * P).round(), {"input_kind": "percent"}),
    "logits": (3 + np.log(P), {"input_kind": "logits"}),
    "scores": (P * weights(300)[:, None], {"input_kind": "scores"}),
}


def solved(p, totals, weight=None, **options):
    result = distcal.calibrate(p, totals, weight, keep_model=True, **options)
    assert result.converged
    assert "model" not in result.warning_codes
    return result


def errors(result, p):
    """Of the solved rows, which must be what the summary says."""
    again = distcal.predict(p, result.model)
    found = np.abs(np.asarray(again.q) - np.asarray(result.q))
    assert np.nanmax(found) == pytest.approx(result.saved_map["largest_error"], abs=1e-15)
    assert not again.out_of_order_rows
    return np.nanmax(found), np.sqrt(np.nanmean(found**2))


def room(p, q, new):
    """For each new value, the highest result of a lower score and the lowest of a higher one."""
    lower, higher = p[None] < new[:, None], p[None] > new[:, None]
    return np.where(lower, q, 0).max(axis=1), np.where(higher, q, 1).min(axis=1)


def assert_valid(q, tol=1e-9):
    assert 0 <= q.min() <= q.max() <= 1
    assert_allclose(q.sum(axis=1), 1, rtol=0, atol=tol)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("raking", {"method": "rake"}),
        ("bands", {"bands": 5} | SQUARED | QUICK),
        ("bands", {"bands": 5} | KL),
    ],
)
def test_exact_forms_give_the_results_again(table, form, options):
    p, kind = TABLES[table]
    weight = weights(300) * (np.arange(300) % 9 > 0)
    result = solved(p, FAR, weight, **options, **kind)
    assert result.saved_map["strata"] == {form: 1}
    assert errors(result, p)[0] <= 1e-9


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("options", [STRICT, KL, STRICT | {"ties": "equal"}], ids=str)
def test_strict_order_gives_the_results_again(table, options):
    p, kind = TABLES[table]
    assert errors(solved(p, SHARES, weights(300), **options, **QUICK, **kind), p)[1] <= 1e-3


@pytest.mark.parametrize(
    "options",
    [{"solver": "qp"}, {"solver": "qp", "bands": 4}, {"solver": "dykstra"} | QUICK, APART],
    ids=str,
)
def test_each_solver_leaves_a_map(options):
    p = votes(300 if options is APART else 60)
    largest, rms = errors(solved(p, SHARES, **options), p)
    assert largest <= 1e-9 if "bands" in options else rms <= 1e-3


@pytest.mark.parametrize(
    "options", [{"method": "rake"}, APART | SQUARED | {"bands": 4}, APART], ids=str
)
def test_a_map_is_found_across_partitions_and_used_in_any(options):
    result = solved(P, SHARES, **{"partition_rows": 100} | options)
    assert errors(result, P)[0] <= 1e-9
    apart = distcal.predict(NEW, result.model, partition_rows=7)
    assert_array_equal(apart.q, distcal.predict(NEW, result.model).q)


def test_raking_is_its_factors_and_promises_no_order():
    result = solved(P, FAR, method="rake")
    raked = NEW * (result.q[0] / P[0])
    new = distcal.predict(NEW, result.model)
    assert_allclose(new.q, raked / raked.sum(axis=1, keepdims=True), rtol=1e-12)
    assert new.out_of_order_rows is None


def test_the_affine_table_is_its_line_until_a_value_would_be_negative():
    p, shift = 0.6 * P + 0.1, np.array([-0.05, 0.05, 0, 0])
    result = solved(p, p.mean(axis=0) + shift, **STRICT)
    assert result.saved_map["strata"] == {"affine": 1}
    new, fits = distcal.predict(NEW, result.model), NEW[:, 0] >= 0.05
    assert_allclose(new.q[fits], NEW[fits] + shift, rtol=0, atol=1e-12)
    assert_valid(new.q)
    assert (new.q[~fits, 0] == 0).all()
    assert 0 < new.out_of_order_rows < (~fits).sum()


@pytest.mark.parametrize("kind", ["probabilities", "logits"])
def test_one_score_has_its_logit_shifted(kind):
    p, new = P[:, 0], np.linspace(0.001, 0.999, 500)
    given = (lambda x: np.log(x / (1 - x))) if kind == "logits" else (lambda x: x)
    result = solved(given(p), 0.4, input_kind=kind)
    assert errors(result, given(p))[0] <= 1e-9
    odds = new / (1 - new) * result.q[0] / (1 - result.q[0]) * (1 - p[0]) / p[0]
    q = distcal.predict(pd.Series(given(new)), result.model).q
    assert_allclose(q, odds / (1 + odds), rtol=1e-10)


@pytest.mark.parametrize("options", [{"method": "rake"}, {"bands": 4} | KL], ids=str)
def test_zeros_stay_and_a_class_with_no_total_gets_nothing(options):
    p, new = votes(300), votes(200, seed=1)
    p, new = p[p[:, 0] < 0.9], new[new[:, 0] < 0.9]
    q = distcal.predict(new, solved(p, [0, 0.3, 0.3, 0.4], **options).model).q
    assert_valid(q)
    assert not q[:, 0].any()
    q = distcal.predict(p[:50, ::-1], solved(p, [0.24, 0.25, 0.25, 0.26], **options).model).q
    assert_array_equal(q == 0, p[:50, ::-1] == 0)


@pytest.mark.parametrize("options", [STRICT, KL], ids=str)
@pytest.mark.parametrize("table", [softmax, votes])
def test_a_new_row_is_counted_only_if_no_valid_row_keeps_the_order(table, options):
    p, new = table(40), table(300, seed=1)
    result = solved(p, SHARES, **options, **QUICK)
    found, (low, high) = distcal.predict(new, result.model), room(p, result.q, new)
    assert_valid(found.q)
    beyond = np.maximum(low - found.q, found.q - high).max(axis=1)
    late = beyond > 1e-9
    assert (table is softmax) <= late.sum() == found.out_of_order_rows < 150
    assert found.largest_overtaking == pytest.approx(beyond.max(), abs=1e-9)
    for bounds in np.stack([low, high], axis=2)[late]:
        found = linprog(np.zeros(4), A_eq=np.ones((1, 4)), b_eq=[1], bounds=bounds)
        assert found.status == 2  # Infeasible, and not merely unsolved.


@pytest.mark.parametrize("options", [SQUARED | QUICK, KL], ids=str)
def test_new_rows_keep_the_order_between_the_solved_bands(options):
    result = solved(P, FAR, bands=5, **options)
    edges = np.quantile(P, [0.2, 0.4, 0.6, 0.8], axis=0, method="inverted_cdf")
    old, new = ((p[None] > edges[:, None]).sum(axis=0) for p in (P, NEW))
    found, (low, high) = distcal.predict(NEW, result.model), room(old, result.q, new)
    assert_valid(found.q)
    late = (np.maximum(low - found.q, found.q - high) > 1e-9).any(axis=1)
    assert late.sum() == found.out_of_order_rows < 20
    assert (late == ((low.sum(axis=1) > 1 + 1e-9) | (high.sum(axis=1) < 1 - 1e-9))).all()


def test_an_error_in_the_last_digit_moves_no_row_to_another_band():
    result = solved(P, FAR, bands=5, **KL)
    assert_allclose(distcal.predict(P * (1 + 4e-16), result.model).q, result.q, rtol=0, atol=1e-9)


@pytest.mark.parametrize("options", [STRICT | QUICK, APART | {"partition_rows": 1_000}], ids=str)
def test_a_large_table_keeps_fewer_knots_and_says_what_that_costs(monkeypatch, options):
    monkeypatch.setattr(saving, "_MOST_KNOTS", 0)
    p = softmax(3_000, 3)
    result = solved(p, [0.25, 0.35, 0.4], **options)
    assert result.saved_map["order_tolerance"] == COARSE_STEP
    assert len(result.model.map.maps[0].knots.keys) < p.size / 2
    assert errors(result, p)[1] <= 1e-3
    new = softmax(300, 3, seed=1)
    found, (low, high) = distcal.predict(new, result.model), room(p, result.q, new)
    assert np.maximum(low - found.q, found.q - high).max() <= found.largest_overtaking + COARSE_STEP


def rough(**options):
    """Tied scores, and sweeps that stop far from the optimum."""
    return distcal.calibrate(votes(150, trees=40), FAR, solver="dykstra", gap=0.5, **options)


def test_tied_rows_are_solved_again_if_no_map_gives_their_results(monkeypatch):
    monkeypatch.setattr(recovery, "CLOSE", 1e-13)
    plain, refined = rough(), rough(keep_model=True)
    assert refined.converged
    assert refined.saved_map["refined_strata"] == 1
    assert not np.array_equal(refined.q, plain.q)
    assert refined.cost <= plain.cost * (1 + 1e-7)


def test_a_map_that_misses_its_own_rows_is_refused_with_a_remedy_that_works(monkeypatch):
    monkeypatch.setattr(recovery, "_MOST_PASSES", 1)
    table, options = stored("twelve_classes"), {"distance": "kl", "solver": "admm"}
    with pytest.raises(saving.MapError, match=r"misses its own rows.*--ties equal"):
        distcal.calibrate(*table, keep_model=True, **options)
    result = distcal.calibrate(*table, keep_model=True, ties="equal", **options)
    assert_allclose(distcal.predict(table[0], result.model).q, result.q, atol=1e-9)


def in_strata(p, count, seed=0):
    rng = np.random.default_rng([seed, 3])
    return frame(p).assign(g=rng.integers(count, size=len(p)), h=rng.choice(["x", "y"], len(p)))


def totals_by(levels, seed=0):
    return {
        g: dict(zip(CLASSES, samples.shares(4, seed + k), strict=True))
        for k, g in enumerate(levels)
    }


@pytest.mark.parametrize("options", [STRICT, {"bands": 3} | KL, {"method": "rake"}], ids=str)
def test_strata_from_the_compiled_loop(options):
    table = in_strata(softmax(4_000), 600)
    gap = {} if "method" in options else QUICK
    result = solved(table, totals_by(set(table.g)), by="g", min_spread=0, **options, **gap)
    assert result.path[0] == "compiled"
    assert errors(result, table)[0] <= 1e-9
    assert_valid(distcal.predict(frame(NEW).assign(g=table.g[:400]), result.model).q.to_numpy())


def test_strata_that_were_raked_or_skipped():
    table = in_strata(P, 3)
    table.loc[5, "p_a"] = np.nan
    shares = [0.003, 0.297, 0.3, 0.4], [0.25] * 4, [0.25] * 4
    totals = {g: dict(zip(CLASSES, own, strict=True)) for g, own in enumerate(shares)}
    options = {"on_flatten": "rake", "min_spread": 0.7, "on_bad_row": "skip"}
    result = solved(table, totals, by="g", **options, **QUICK)
    assert result.saved_map["strata"]["raking"] == 1 < len(result.saved_map["strata"])
    again = distcal.predict(table, result.model).q
    assert again.loc[5].isna().all()
    assert_allclose(again[table.g == 0], result.q[table.g == 0], rtol=0, atol=1e-9)
    assert errors(result, table)[1] <= 1e-3


def test_an_unseen_stratum_is_refused_by_name_or_left_as_it_is():
    nothing = {7: dict.fromkeys(CLASSES, 0)}
    model = solved(in_strata(P, 2), totals_by(range(2)) | nothing, by="g", **QUICK).model
    new = frame(NEW[:5]).assign(g=["01", "0", "7", "9", "9"])
    with pytest.raises(InputError, match=r"3 rows .* g='7'; g='9'.* --missing-strata free"):
        distcal.predict(new, model)
    found = distcal.predict(new, model, missing_strata="free")
    assert (found.unseen_cells, found.unseen_rows) == (2, 3)
    assert_array_equal(found.q[2:], NEW[2:5])
    assert_array_equal(found.q[:2], distcal.predict(new[:2].assign(g=[1, 0]), model).q)


@pytest.mark.parametrize("options", [{"method": "rake"}, {"bands": 4} | KL], ids=str)
def test_an_unseen_cell_is_raked_by_its_levels(options):
    table = in_strata(P, 3).query("g < 2 or h == 'x'")
    margins = {"g": totals_by(range(3)), "h": totals_by("xy", 5)}
    asked = {"margins": margins, "rescale_targets": True}
    result = solved(table, None, **asked, **options)
    assert errors(result, table)[0] <= 1e-9
    assert distcal.predict(table, result.model).max_share_error <= 1e-9

    raked = distcal.calibrate(table, method="rake", **asked).q / table.filter(like="p_").to_numpy()
    factors = raked.groupby([table.g, table.h]).first()
    wanted = NEW[:9] * (factors.loc[2, "x"] * factors.loc[0, "y"] / factors.loc[0, "x"]).to_numpy()
    found = distcal.predict(frame(NEW[:9]).assign(g=2, h="y"), result.model)
    assert_allclose(found.q, wanted / wanted.sum(axis=1, keepdims=True), rtol=1e-6)
    assert (found.unseen_cells, found.unseen_rows) == (1, 9)
    assert "g='2', h='y'" in found.warnings[-1]
    with pytest.raises(InputError, match=r"9 rows that the model has no totals for: h='z'\."):
        distcal.predict(frame(NEW[:9]).assign(g=2, h="z"), result.model)


def test_rows_under_no_total_stay_as_they_are():
    table, new = in_strata(P.astype(np.float32), 3), in_strata(NEW, 4)
    result = solved(table, totals_by(range(2)), by="g", missing_strata="free", method="rake")
    assert result.saved_map["strata"] == {"raking": 2, "unmoved": 1}
    assert errors(result, table)[0] <= 1e-9
    assert_array_equal(distcal.predict(new, result.model).q[new.g > 1], NEW[new.g > 1])


def test_the_new_shares_are_compared_with_the_targets():
    totals, new = totals_by(range(3)), in_strata(NEW, 3, seed=1).assign(w=weights(400))
    model = solved(in_strata(P, 3).assign(w=1.0), totals, "w", by="g", method="rake").model
    found = distcal.predict(new, model)
    weight = new.w.groupby(new.g).sum()
    shares = found.q.mul(new.w, axis=0).groupby(new.g).sum().div(weight, axis=0)
    misses = (shares.set_axis(CLASSES, axis=1) - pd.DataFrame(totals).T).abs()
    (margin,), (g, label) = found.margins, misses.stack().idxmax()
    assert found.max_share_error == pytest.approx(misses.max(axis=None))
    assert margin["mean_share_error"] == pytest.approx(np.average(misses.max(axis=1), None, weight))
    assert (margin["worst_level"], margin["worst_class"]) == ({"g": str(g)}, label)
    unweighted = distcal.predict(new.drop(columns="w"), model)
    assert "count each row once" in unweighted.warnings[0]
    assert sum(unweighted.totals_after.values()) == pytest.approx(400)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="g"), {}, "no column 'g' for the model's strata"),
        (lambda t: t.drop(columns="p_b"), {}, "no column 'p_b'"),
        (lambda t: t.assign(p_e=0.0), {}, "no total for class 'e'"),
        (lambda t: t.assign(q_a=0.0), {}, "--output-prefix"),
        (lambda t: t[:0], {}, "no rows"),
        (lambda t: t[["p_a", "p_b"]].to_numpy(), {}, "4 classes"),
        (lambda t: t, {"by": "h"}, "its own strata"),
        (lambda t: t, {"score": "a"}, "its own strata and classes"),
    ],
)
def test_a_table_that_does_not_fit_the_model_is_refused(change, options, message):
    table = in_strata(P, 2)
    model = solved(table, totals_by(range(2)), by="g", method="rake").model
    with pytest.raises(InputError, match=message):
        distcal.predict(change(table), model, **options)


def test_columns_are_matched_by_name():
    result = solved(frame(P), dict(zip(CLASSES, FAR, strict=True)), method="rake")
    renamed = (100 * frame(P)).iloc[:, ::-1].rename(columns=lambda name: f"s{name[1:]}")
    found = distcal.predict(renamed, result.model, input_prefix="s_", input_kind="percent")
    pd.testing.assert_frame_equal(found.q, result.q, rtol=0, atol=1e-12)


@pytest.mark.parametrize("options", [{"bands": 10} | KL, STRICT], ids=str)
def test_a_forests_rounded_votes(shared, options):
    table = pd.read_parquet(shared / "data" / "crash_injury_forest.parquet")
    targets = shared / "data" / "crash_injury_forest.targets.csv"
    result = solved(table, targets, "weight", gap=0.05, **options)
    largest, rms = errors(result, table)
    assert largest <= 1e-9 if "bands" in options else rms <= 1e-3
