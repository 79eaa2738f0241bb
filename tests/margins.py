"""Seeded voter files, and margins that a hidden true table meets."""

import numpy as np

from tests import convex, samples

CLASSES = list(samples.CLASSES[:3])
P, Q = [f"p_{c}" for c in CLASSES], [f"q_{c}" for c in CLASSES]


def voters(rows=300, seed=0):
    """Precincts nest in counties, and age and sex cross both. Each class's column is the truth."""
    rng = np.random.default_rng([seed, 3])
    p, precinct = samples.softmax(rows, 3, seed, 1.0), rng.integers(0, 6, rows)
    age, sex = rng.integers(0, 3, rows), rng.integers(0, 2, rows)
    truth = p * np.exp(sum(0.3 * rng.normal(size=(6, 3))[own] for own in (precinct, age, sex)))
    return samples.frame(p).assign(
        county=np.array(["Adams", "Brown"])[precinct // 3],
        precinct=precinct,
        age=np.array(["18-29", "30-64", "65+"])[age],
        sex=np.array(["f", "m"])[sex],
        w=samples.weights(rows, seed),
        **{f"true_{c}": own for c, own in zip(CLASSES, truth.T / truth.sum(axis=1), strict=True)},
    )


def sums(table, by, prefix="true_", weight=None):
    """In the long shape."""
    by = [by] if isinstance(by, str) else list(by)
    values = table[[prefix + c for c in CLASSES]].set_axis(CLASSES, axis=1)
    values = values.mul(table[weight] if weight else 1, axis=0)
    wide = values.groupby([table[name] for name in by]).sum().reset_index()
    return wide.melt(by, var_name="class", value_name="total")


def saved(folder, table, *names):
    """The flags for these margins, once they and the table are in the folder."""
    table.to_parquet(folder / "in.parquet")
    for name in names:
        sums(table, name).to_csv(folder / f"{name}.csv", index=False)
    return " ".join(f"--margin {name}={name}.csv" for name in names)


def least_divergence(table, margins, weight=None):
    """By cvxpy's exponential cone. A line has a total, or a low and a high, or none of them."""
    import cvxpy as cp

    w = table[weight].to_numpy() if weight else np.ones(len(table))
    q = cp.Variable((len(table), len(CLASSES)), nonneg=True)
    constraints = [cp.sum(q, axis=1) == 1]
    for name, lines in margins.items():
        for line in lines.to_dict("records"):
            total = (w * (table[name] == line[name]).to_numpy()) @ q[
                :, CLASSES.index(line["class"])
            ]
            low, high = (line.get(end, np.nan) for end in ("low", "high"))
            constraints += [total >= low] * (low == low) + [total <= high] * (high == high)
            constraints += [total == line["total"]] * (line["total"] == line["total"])
    cost = w @ cp.sum(cp.kl_div(q, table[P].to_numpy()), axis=1)
    # Totals that force a cell to 0 leave no interior, which costs the solver a digit.
    convex.minimum(cp.Problem(cp.Minimize(cost), constraints), accuracy=1e-6)
    return q.value


def loosened(lines, rng):
    """Some totals blank, and some as ranges that hold the truth."""
    kind, total = rng.integers(0, 4, len(lines)), lines["total"]
    below, above = rng.uniform(0, 0.15, (2, len(lines)))
    return lines.assign(
        total=total.where(kind == 0),
        low=(total * (1 - below)).where(kind >= 2),
        high=(total * (1 + above)).where(
            (kind == 2) | (rng.random(len(lines)) < 0.7) & (kind == 3)
        ),
    )
