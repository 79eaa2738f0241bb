"""Bad rows: how many for each cause, and the first few, in mergeable form."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Integers
from distcal.notes import Note

_EXAMPLES = 5
MOST_VALUES = 20

RowNumbers = int | Integers
"""From 0: that of a piece's first row if the others follow it, or else every row's."""


@dataclass(frozen=True)
class Cause:
    problem: str  # completes "3 rows with ..."
    remedy: str
    skippable: bool = False


Rule = Callable[[Collection[str]], Cause | None]
"""Such a function says what is wrong with all of a column's distinct values, if anything is."""


@dataclass(frozen=True)
class Faults:
    found: dict[Cause, tuple[int, list[str]]] = field(default_factory=dict)
    seen: dict[Rule, dict[str, str]] = field(default_factory=dict)
    """For a rule that no piece can judge alone: the first values, with an example of each."""

    @classmethod
    def where(
        cls,
        bad: NDArray[np.bool_],
        cause: Cause,
        numbers: RowNumbers,
        describe: Callable[[int], str],
    ) -> "Faults":
        """Rows are numbered from 1, not counting a header."""
        rows = np.flatnonzero(bad).tolist()
        first = rows[:_EXAMPLES]
        named = numbers[first] if isinstance(numbers, np.ndarray) else np.add(first, numbers)
        examples = [f"row {n + 1:,}: {describe(i)}" for i, n in zip(first, named, strict=True)]
        return cls({cause: (len(rows), examples)} if rows else {})

    def __add__(self, other: "Faults") -> "Faults":
        found = dict(self.found)
        for cause, (count, examples) in other.found.items():
            earlier_count, earlier = found.get(cause, (0, []))
            found[cause] = (earlier_count + count, (earlier + examples)[:_EXAMPLES])
        seen = dict(self.seen)
        for rule, values in other.seen.items():
            known = seen.get(rule, {})
            seen[rule] = dict(islice((known | values | known).items(), MOST_VALUES))
        return Faults(found, seen)

    @property
    def skippable(self) -> bool:
        return all(cause.skippable for cause in self.found)

    def in_brief(self) -> str:
        return "; ".join(
            f"{count:,} with {cause.problem} ({', '.join(e.partition(':')[0] for e in examples)}"
            f"{' and more' * (count > len(examples))})"
            for cause, (count, examples) in self.found.items()
        )

    def as_note(self, skipped: int, rows: int) -> Note:
        words = f"Skipped {skipped:,} of {rows:,} rows, whose results are empty: {self.in_brief()}."
        return Note("rows_skipped", words)

    def refuse(self, table: str) -> None:
        """Raise, if there are any."""
        lines = []
        for cause, (count, examples) in self.found.items():
            lines.append(f"{table} has {count:,} row{'s' * (count > 1)} with {cause.problem}:")
            lines += [f"  {example}" for example in examples]
            lines.append(cause.remedy)
        for rule, values in self.seen.items():
            if broken := rule(values):
                examples = [f"  {example}" for example in values.values()]
                lines += [f"{table} has {broken.problem}:", *examples, broken.remedy]
        if self.found and self.skippable:
            lines.append("Or add --on-bad-row skip, to keep such rows with empty results.")
        if lines:
            raise InputError("\n".join(lines))
