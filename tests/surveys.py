"""A seeded survey, its margins, and independent checks of calibrated weights."""

import numpy as np
import pandas as pd
from scipy.optimize import linprog

LEVELS = {
    "age": ["18-29", "30-44", "45-64", "65+"],
    "sex": ["f", "m"],
    "region": ["north", "south", "west"],
}


def survey(rows=200, seed=0, replicates=0):
    """Each replicate drops a fifth of the rows, as a jackknife does. The stream never changes."""
    random = np.random.RandomState(seed)
    table = pd.DataFrame({name: random.choice(own, rows) for name, own in LEVELS.items()})
    table["income"] = np.exp(random.normal(10, 0.6, rows)).round()
    table["w"] = random.uniform(10, 50, rows).round(2)
    for k in range(replicates):
        table[f"rw_{k + 1}"] = table["w"] * 1.25 * (np.arange(rows) % 5 != k)
    return table


def fieldwork(homes=60, seed=0):
    """People in households, in 3 strata of 4 PSUs, in no order. Some answers are missing."""
    random = np.random.RandomState(seed)
    home = random.permutation(np.repeat(np.arange(homes), random.randint(1, 5, homes)))
    table = survey(len(home), seed + 1).assign(home=home + 1, psu=home % 4 + 1, area=home % 3 + 1)
    table["w"] = random.uniform(10, 50, homes).round(2)[home]
    table["tenure"] = random.choice(["own", "rent"], homes)[home]
    table["edu"] = random.choice(["college", "none", "school"], len(home))
    table["hours"] = random.normal(30, 8, len(home)).round()
    table["vote"] = random.choice(["no", "yes"], len(home))
    for name in "edu", "hours", "vote":
        table[name] = table[name].mask(random.random_sample(len(home)) < 0.15)
    return table


def margins_of(table, columns=LEVELS, numeric=(), by=(), seed=0, pull=0.25):
    """The totals under some other positive weights, so that they can be met."""
    random, logs = np.random.RandomState(seed), 0.0
    for name in LEVELS:
        codes, levels = pd.factorize(table[name], sort=True)
        logs += pull * random.normal(size=len(levels))[codes]
    truth = table["w"] * np.exp(logs + pull * random.normal(size=len(table)))
    found = {}
    for name in columns:
        keys = [*by, *([name] if isinstance(name, str) else name)]
        found[name] = truth.groupby([table[key] for key in keys]).sum().to_dict()
    for name in numeric:
        terms = truth * table[name]
        found[name] = terms.groupby([table[k] for k in by]).sum().to_dict() if by else terms.sum()
    return found


def stacked(margins):
    lines = [
        (name, level, total)
        for name, own in margins.items()
        for level, total in (own if isinstance(own, dict) else {"": own}).items()
    ]
    return pd.DataFrame(lines, columns=["variable", "level", "total"])


def design(table, margins):
    """A row for each total of margins without strata, and those totals."""
    lines = stacked(margins)
    rows = [table[v] == level if level else table[v] for v, level, _ in lines.to_numpy()]
    return np.array(rows, float), lines["total"].to_numpy()


def assert_met(table, margins, column="calibrated_weight"):
    x, totals = design(table, margins)
    np.testing.assert_allclose(x @ table[column].to_numpy(), totals, rtol=2e-9)


def tightest(table, margins, bound, side, weight="w"):
    """The least HIGH (`side` 1) or the greatest LOW (−1), by a programme with a factor a row."""
    (x, totals), rows = design(table, margins), len(table)
    sums = np.column_stack([x * table[weight].to_numpy() / totals[:, None], np.zeros(len(x))])
    limits = side * np.column_stack([np.eye(rows), -np.ones(rows)])
    box = [(bound, None) if side > 0 else (0, bound)] * rows + [(0, None)]
    return linprog([0] * rows + [side], limits, [0] * rows, sums, [1] * len(x), box).x[-1]
