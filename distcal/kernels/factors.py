"""Moving probabilities by factors: raking, Kullback-Leibler divergence, and its row step."""

import math

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector, compiled, shared
from distcal.kernels.newton import Response
from distcal.kernels.strata import span, stratum_of
from distcal.kernels.sums import TILE, drained

FLOOR = 1e-15
"""A score counts as at least this in the divergence, so that every total can be reached."""
LOG_CEILING = 1e-4
"""No value can pass its row's sum. Saying so keeps a wild multiplier from overflowing."""
_LOG2_E, _LOG_2_HEAD, _LOG_2_TAIL = 1 / math.log(2), 0.693145751953125, 1.4286068203094173e-06
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ARTANH = tuple(2 / k for k in range(21, 0, -2))
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


def factors_from(logs: Matrix) -> Matrix:
    """With 1 as each stratum's largest. If all its logarithms are −inf, all its factors are 0."""
    largest = logs.max(axis=1, keepdims=True)
    shifted = logs - np.where(largest > -np.inf, largest, 0.0)
    factors = shifted.flatten()
    _exp_in_place(factors, np.empty(len(factors), np.int64))
    return np.where(shifted > -np.inf, factors.reshape(logs.shape), 0.0)


@compiled
def raked(p: Matrix, factors: Matrix, floors: Vector, strata: Positions) -> tuple[Matrix, Vector]:
    """Rows of max(p, floor)·factors, divided by their sums, and those sums.

    A row with no probability in any class that has a factor stays as it is.
    """
    q, sums = np.empty(p.shape), np.zeros(p.shape[1])
    for j in range(len(p)):
        for i in range(len(sums)):
            s = stratum_of(strata, i)
            q[j, i] = max(p[j, i], floors[s]) * factors[s, j]
            sums[i] += q[j, i]
    for j in range(len(p)):
        for i in range(len(sums)):
            q[j, i] = q[j, i] / sums[i] if sums[i] > 0 else p[j, i]
    return q, sums


def raked_response(
    p: Matrix, weight: Vector, ends: Integers, factors: Matrix, floor: float
) -> Response:
    """Each stratum's raked totals, and their slopes in the logarithms of its factors."""
    return Response(*_raked_response(np.ascontiguousarray(p), weight, ends, factors, floor))


@compiled
def _raked_response(
    p: Matrix, weight: Vector, ends: Integers, factors: Matrix, floor: float
) -> tuple[Matrix, NDArray[np.float64]]:
    """A tile at a time, as `raked` would give it, so that the table is read once."""
    classes, totals = len(p), np.zeros(factors.shape)
    slopes, q = np.zeros((len(ends), classes, classes)), np.empty((classes, TILE))
    sums = np.empty(TILE)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for start in range(np.uint64(first), np.uint64(last), np.uint64(TILE)):
            size = min(np.uint64(TILE), np.uint64(last) - start)
            for i in range(size):
                sums[i] = 0.0
            for j in range(classes):
                factor = factors[s, j]
                for i in range(size):
                    q[j, i] = max(p[j, start + i], floor) * factor
                    sums[i] += q[j, i]
            for j in range(classes):
                for i in range(size):
                    q[j, i] = q[j, i] / sums[i] if sums[i] > 0 else p[j, start + i]
            for j in range(classes):
                totals[s, j] += tile_dot(weight[start : start + size], q[j])
            _add_slopes(q, np.int64(0), weight[start : start + size], sums, slopes[s])
    return totals, slopes


@compiled
def softmax_slopes(q: Matrix, weight: Vector, ends: Integers) -> NDArray[np.float64]:
    """Σ weight·(diag q − q qᵀ) in each stratum: how its totals follow the log factors."""
    slopes, pulled = np.zeros((len(ends), len(q), len(q))), np.empty(TILE)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for start in range(first, last, TILE):
            _add_slopes(q, start, weight[start : min(start + TILE, last)], pulled, slopes[s])
    return slopes


@shared
def _add_slopes(
    q: Matrix, start: int | np.int64, weights: Vector, pulled: Vector, slopes: Matrix
) -> None:
    """For the tile of rows from `start`. `pulled` is scratch."""
    for j in range(len(q)):
        own = q[j, start:]
        for i in range(len(weights)):
            pulled[i] = weights[i] * own[i]
        for k in range(j):
            overlap = tile_dot(pulled[: len(weights)], q[k, start:])
            # The diagonal is built from these too, since q − q² cancels when q is near 1.
            slopes[j, k] = slopes[k, j] = slopes[j, k] - overlap
            slopes[j, j] += overlap
            slopes[k, k] += overlap


@compiled
def divergence(p: Matrix, q: Matrix, weight: Vector, ends: Integers) -> Vector:
    """Σ weight·(q·log(q / p) − q + p) in each stratum."""
    totals, lanes, logs = np.empty(len(ends)), np.zeros(TILE), np.empty(TILE)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for j in range(len(p)):
            for start in range(first, last, TILE):
                tile = slice(start, min(start + TILE, last))
                before, after, weights = p[j, tile], q[j, tile], weight[tile]
                for i in range(len(weights)):
                    logs[i] = after[i] / max(before[i], FLOOR) if after[i] > 0 else 1.0
                log_in_place(logs, len(weights))
                for i in range(len(weights)):
                    lanes[i] += weights[i] * (after[i] * logs[i] + (before[i] - after[i]))
        totals[s] = drained(lanes, last - first)
    return totals


@compiled
def log_in_place(values: Vector, count: int) -> None:
    """log, of the first `count` numbers, which are positive. It is vectorised, as exp is below.

    The number is 2ᵏ·m, with m near 1, and log(m) = 2·artanh((m − 1) / (m + 1)) has a quick series.
    """
    for i in range(count):
        bits = np.float64(values[i]).view(np.int64)
        k = (bits - _ROOT_HALF_BITS) >> 52
        m = np.int64(bits - (k << 52)).view(np.float64)
        ratio, series, power = (m - 1) / (m + 1), 0.0, np.float64(np.int32(k))
        for term in _ARTANH:
            series = series * (ratio * ratio) + term
        values[i] = power * _LOG_2_HEAD + (ratio * series + power * _LOG_2_TAIL)


@shared
def tile_dot(left: Vector, right: Vector) -> float:
    """In four strands, which do not wait for each other."""
    a = b = c = d = 0.0
    for i in range(len(left) // 4):
        a, b = a + left[4 * i] * right[4 * i], b + left[4 * i + 1] * right[4 * i + 1]
        c, d = c + left[4 * i + 2] * right[4 * i + 2], d + left[4 * i + 3] * right[4 * i + 3]
    for i in range(len(left) // 4 * 4, len(left)):
        a += left[i] * right[i]
    return (a + b) + (c + d)


@compiled
def _exp_in_place(values: Vector, powers: Integers) -> None:
    """exp, of numbers up to 700. Unlike the C library's it is vectorised, and the same everywhere.

    `powers` is scratch. The number is k·log(2) + r, and r goes through Taylor's series.
    """
    for i in range(len(values)):
        x = max(values[i], -700.0)
        k = np.rint(x * _LOG2_E)
        r, series = (x - k * _LOG_2_HEAD) - k * _LOG_2_TAIL, 0.0
        for term in _TAYLOR:
            series = series * r + term
        values[i], powers[i] = series, np.int64(np.int32(k) + 1023) << 52
    scales = powers.view(np.float64)
    for i in range(len(values)):
        values[i] *= scales[i]


@compiled
def normalised(
    x: Matrix,
    z: Matrix,
    relaxation: float,
    shifts: Matrix,
    reach: Vector,
    sums: Vector,
    strata: Positions,
    as_logs: bool,
) -> tuple[Matrix, Vector]:
    """The rows whose logarithms are a blend of x and z, plus shifts·reach, scaled to these sums.

    If `as_logs`, it gives their logarithms, and the constant that the scaling added to each row.
    """
    out, constants = np.empty(x.shape), np.empty(len(sums))
    terms, total = np.empty(min(TILE, len(sums))), np.empty(min(TILE, len(sums)))
    powers = np.empty(len(terms), np.int64)
    for start in range(0, len(sums), TILE):
        tile = slice(start, start + TILE)
        top, own_reach, own_sums = constants[tile], reach[tile], sums[tile]
        size, own_strata = len(top), strata[tile]
        for i in range(size):
            top[i], total[i] = -np.inf, 0.0
        for j in range(len(x)):
            y, new, old = out[j, tile], x[j, tile], z[j, tile]
            for i in range(size):
                y[i] = relaxation * min(new[i], LOG_CEILING) + (1 - relaxation) * old[i]
                y[i] += shifts[stratum_of(own_strata, i), j] * own_reach[i]
                top[i] = max(top[i], y[i])
        for j in range(len(x)):
            y = out[j, tile]
            scaled = terms[:size] if as_logs else y
            for i in range(size):
                scaled[i] = y[i] - top[i]
            _exp_in_place(scaled, powers)
            for i in range(size):
                total[i] += scaled[i]
        for i in range(size):
            total[i] = own_sums[i] / total[i]
        if as_logs:
            log_in_place(total, size)
            for i in range(size):
                top[i] = total[i] - top[i]
        for j in range(len(x)):
            y = out[j, tile]
            for i in range(size):
                y[i] = y[i] + top[i] if as_logs else y[i] * total[i]
    return out, constants


@compiled
def rising_exp(y: Matrix) -> Matrix:
    """exp(y), to 2e-15. Rounding y first keeps the order, which the last bit of exp may not."""
    q, powers = np.empty(y.shape), np.empty(min(TILE, y.shape[1]), np.int64)
    for j in range(len(y)):
        for start in range(0, y.shape[1], TILE):
            logs, values = y[j, start : start + TILE], q[j, start : start + TILE]
            for i in range(len(logs)):
                values[i] = np.rint(min(logs[i], LOG_CEILING) * 2.0**48) / 2.0**48
            _exp_in_place(values, powers)
    return q
