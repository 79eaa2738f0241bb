"""Bad rows: how many for each cause, and the first few, in mergeable form."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError

_EXAMPLES = 5


@dataclass(frozen=True)
class Cause:
    problem: str  # completes "3 rows with ..."
    remedy: str


@dataclass(frozen=True)
class Faults:
    found: dict[Cause, tuple[int, list[str]]] = field(default_factory=dict)

    @classmethod
    def where(
        cls, bad: NDArray[np.bool_], cause: Cause, first_row: int, describe: Callable[[int], str]
    ) -> "Faults":
        """Rows are numbered from 1, not counting a header."""
        rows = np.flatnonzero(bad).tolist()
        examples = [f"row {first_row + i + 1:,}: {describe(i)}" for i in rows[:_EXAMPLES]]
        return cls({cause: (len(rows), examples)} if rows else {})

    def __add__(self, other: "Faults") -> "Faults":
        found = dict(self.found)
        for cause, (count, examples) in other.found.items():
            earlier_count, earlier = found.get(cause, (0, []))
            found[cause] = (earlier_count + count, (earlier + examples)[:_EXAMPLES])
        return Faults(found)

    def refuse(self, table: str) -> None:
        """Raise, if there are any."""
        lines = []
        for cause, (count, examples) in self.found.items():
            lines.append(f"{table} has {count:,} row{'s' * (count > 1)} with {cause.problem}:")
            lines += [f"  {example}" for example in examples]
            lines.append(cause.remedy)
        if lines:
            raise InputError("\n".join(lines))
