"""The geometry of a small chart. A template turns it into SVG."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Numbers = Iterable[float]

_GRAIN = 3  # A cloud has at most one dot in each square of this side.


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def linear(cls, title: str, low: float, high: float, form: str = "g", most: int = 5) -> "Axis":
        """Make an axis that ends on round numbers, with up to about `most` steps between them."""
        least = (high - low or abs(high) or 1.0) / most
        power = 10.0 ** math.floor(math.log10(least))
        step = next(m * power for m in (1, 2, 5, 10) if m * power >= least * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        values = [k * step for k in range(min(first, last - 1), last + 1)]
        return cls(title, values[0], values[-1], {value: f"{value:{form}}" for value in values})

    @classmethod
    def of_powers(cls, title: str, low: float, high: float) -> "Axis":
        """Make an axis for values that are already logarithms to base 10."""
        first, last = math.floor(low), max(math.ceil(high), math.floor(low) + 1)
        powers = range(last, first - 1, -math.ceil((last - first) / 5))
        return cls(title, first, last, {k: f"1e{k}" if k else "1" for k in powers})

    def place(self, values: Numbers, start: float, stop: float) -> list[float]:
        placed = np.interp(list(values), [self.low, self.high], [start, stop])
        return [round(value, 1) for value in placed.tolist()]


class Dot(NamedTuple):
    x: float
    y: float
    radius: float
    style: str
    text: str


@dataclass
class Plot:
    """Styles are CSS classes. Whatever lies beyond an axis is drawn at its end."""

    title: str
    x: Axis
    y: Axis
    width: int = 290
    height: int = 270
    paths: list[tuple[str, str]] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)

    @property
    def frame(self) -> tuple[int, int, int, int]:
        """The plotting area has these left, right, bottom and top edges."""
        return 54, self.width - 18, self.height - 42, 12

    def xs(self, values: Numbers) -> list[float]:
        return self.x.place(values, *self.frame[:2])

    def ys(self, values: Numbers) -> list[float]:
        return self.y.place(values, *self.frame[2:])

    def line(self, x: Numbers, y: Numbers, style: str) -> None:
        points = [f"{a:g} {b:g}" for a, b in zip(self.xs(x), self.ys(y), strict=True)]
        if points:  # A lone point is doubled, so that its round cap shows.
            self.paths.append(("M" + " ".join(points + points[-1:]), style))

    def cloud(self, x: Numbers, y: Numbers, style: str) -> None:
        """Draw any number of points in a bounded size, as one path whose round caps are dots."""
        points = np.column_stack([self.xs(x), self.ys(y)])
        _, firsts = np.unique(points // _GRAIN, axis=0, return_index=True)
        self.paths.append(("".join(f"M{a:.0f} {b:.0f}h0" for a, b in points[firsts]), style))

    def diagonal(self) -> None:
        end = min(self.x.high, self.y.high)
        self.line([0, end], [0, end], "guide")

    def dot(self, x: float, y: float, radius: float, style: str, text: str = "") -> None:
        self.dots.append(Dot(self.xs([x])[0], self.ys([y])[0], round(radius, 1), style, text))
