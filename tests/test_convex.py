"""The check that every convex oracle's answer must pass."""

import cvxpy as cp
import numpy as np
import pytest

from tests import convex

# The least of ½x² with x ≥ 1 is at x = 1, with no slack and a multiplier of 1.
AT_LEAST_ONE = convex.Programme(np.eye(1), np.zeros(1), -np.eye(1), -np.ones(1))
RIGHT = np.array([[1.0], [0.0], [1.0]])


@pytest.mark.parametrize(
    "wrong",
    [(0.999, 0, 0.999), (1.001, 0.001, 1.001), (1, 0, 1.001), (np.nan, 0, 1)],
    ids=["infeasible", "not the least", "wrong multiplier", "not a number"],
)
def test_a_wrong_answer_is_never_accepted(wrong):
    answers = [RIGHT, wrong := np.array(wrong)[:, None]]
    assert AT_LEAST_ONE.checked(lambda _: answers.pop(), 1e-8) == (1, 1)
    assert not answers
    with pytest.raises(AssertionError, match="no optimum"):
        AT_LEAST_ONE.checked(lambda _: wrong, 1e-8)


@pytest.mark.parametrize(("cost", "least"), [(cp.square, 1), (cp.exp, np.e)])
def test_each_solver_finds_a_known_minimum_and_none_where_there_is_none(cost, least):
    x = cp.Variable()
    objective = cp.Minimize(cost(x) + 2)
    assert convex.minimum(cp.Problem(objective, [x >= 1])) == pytest.approx(least + 2, abs=1e-8)
    assert x.value == pytest.approx(1, abs=1e-8)
    with pytest.raises(AssertionError, match="no optimum"):
        convex.minimum(cp.Problem(objective, [x >= 1, x <= 0]))
