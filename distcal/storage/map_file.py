"""A solved map, and the JSON file that holds one. docs/new-rows.md describes the format."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix
from distcal.kernels.knots import Knots
from distcal.options import Options
from distcal.problem.formula import Form
from distcal.problem.solved_map import Rules, SolvedMap
from distcal.problem.strata_maps import StrataMaps
from distcal.storage import model_document
from distcal.storage.paths import Location, PathName

"""Formats 1 and 2 are the calibrators'. Format 3 had one `map`, where this has a list of `maps`."""
SETTINGS = (
    *("columns", "score", "weight", "input_kind", "input_prefix", "output_prefix"),
    *("on_bad_row", "missing_strata", "ties"),
)
"""The run's options that `apply` starts from."""

_TYPES = {"forms": "u1", "starts": "<i8"}  # Every other array is "<f8".


@dataclass(frozen=True, eq=False)
class StoredTotals:
    """The strata of a job or the levels of a margin, with their targets as shares."""

    name: str
    by: tuple[str, ...]
    levels: list[tuple[str, ...]]
    low: Matrix  # levels × classes
    high: Matrix
    logs: Matrix | None = None
    """A margin's raking factors, as logarithms."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TotalsModel:
    """What `run --save-model` writes: the map from a row's scores and stratum to its results."""

    method: ClassVar[str] = "totals"

    map: StrataMaps
    classes: list[str]
    cells: StoredTotals
    margins: Sequence[StoredTotals] = ()
    settings: dict[str, Any]
    order_source: str
    fidelity: dict[str, Any]
    """How closely it gave the solved rows their results, as in a summary's `saved_map`."""
    notes: list[str] = field(default_factory=list)
    job_key: str | None = None
    """That of the output that it was made with."""

    def __repr__(self) -> str:
        return f"TotalsModel(classes={self.classes}, strata={self.fidelity['strata']})"

    @cached_property
    def checksum(self) -> str:
        return model_document.checksum(self._content())

    def write(self, path: PathName | Location, *, overwrite: bool = False) -> None:
        model_document.write(self._content(), path, "--save-model", overwrite)

    @classmethod
    def restored(cls, content: dict[str, Any]) -> "TotalsModel":
        """Raises ValueError, TypeError or LookupError unless the parts fit together."""
        classes = [str(name) for name in content["classes"]]
        cells, *margins = (
            _totals(t, len(classes)) for t in [content["cells"], *content["margins"]]
        )
        first, *others = [content["map"]] if content["format_version"] == 3 else content["maps"]
        solved = StrataMaps([_map(stored, cells.low.shape) for stored in (first, *others)])
        if any(margin.logs is None for margin in margins):
            raise ValueError("a margin has no factors")
        Options(**{name: content["settings"][name] for name in SETTINGS})
        plain = "settings", "order_source", "fidelity", "notes", "job_key"
        rest = {name: content[name] for name in plain}
        return cls(map=solved, classes=classes, cells=cells, margins=margins, **rest)

    def _content(self) -> dict[str, Any]:
        return {
            "format_version": model_document.FORMAT_VERSION,
            "method": self.method,
            "classes": self.classes,
            "settings": self.settings,
            "order_source": self.order_source,
            "fidelity": self.fidelity,
            "notes": self.notes,
            "job_key": self.job_key,
            "cells": _as_text(vars(self.cells)),
            "margins": [_as_text(vars(margin)) for margin in self.margins],
            "maps": list(map(_map_as_text, self.map.maps)),
        }


def _map_as_text(solved: SolvedMap) -> dict[str, Any]:
    arrays = {own.name: getattr(solved, own.name) for own in fields(solved)}
    rules, knots = arrays.pop("rules"), arrays.pop("knots")
    return _as_text({"rules": rules._asdict(), **arrays, **knots._asdict()})


def _map(stored: dict[str, Any], shape: tuple[int, ...]) -> SolvedMap:
    arrays = {name: _array(stored, name) for name in stored if name != "rules"}
    knots = Knots(*map(arrays.pop, Knots._fields))
    arrays["numbers"] = arrays["numbers"].reshape(shape)
    arrays["means"] = arrays.get("means", np.zeros(shape)).reshape(shape)  # Format 3 has none.
    solved = SolvedMap(Rules(**stored["rules"]), knots=knots, **arrays)
    _require_whole(solved)
    return solved


def _as_text(parts: dict[str, Any]) -> dict[str, Any]:
    """Arrays are in base 64, which keeps every bit and reads millions of numbers in a moment."""

    def encoded(name: str, array: NDArray[Any]) -> str:
        return base64.b64encode(np.ascontiguousarray(array, _TYPES.get(name, "<f8")).data).decode()

    return {k: encoded(k, v) if isinstance(v, np.ndarray) else v for k, v in parts.items()}


def _array(stored: dict[str, Any], name: str) -> Any:
    kind = np.dtype(_TYPES.get(name, "<f8"))
    array = np.frombuffer(base64.b64decode(stored[name], validate=True), kind)
    if np.isnan(array).any():
        raise ValueError(f"{name} holds NaN")
    return array.astype(kind.newbyteorder("="))


def _totals(stored: dict[str, Any], classes: int) -> StoredTotals:
    by, levels = tuple(map(str, stored["by"])), [tuple(level) for level in stored["levels"]]
    if {len(level) for level in levels} != {len(by)}:
        raise ValueError("the levels do not fit their columns")
    names = ["low", "high"] + ["logs"] * (stored["logs"] is not None)
    arrays = [_array(stored, name).reshape(len(levels), classes) for name in names]
    return StoredTotals(str(stored["name"]), by, levels, *arrays)


def _require_whole(solved: SolvedMap) -> None:
    """Compiled code checks no index, so these must hold before it runs."""
    (starts, keys, values), (strata, classes) = solved.knots, solved.numbers.shape
    counts = np.diff(starts).reshape(strata, classes)
    if not (
        len(solved.forms) == len(solved.slopes) == len(solved.offsets) == strata
        and solved.forms.max() < Form.BY_ROW
        and starts.min() == starts[0] == 0
        and starts[-1] == len(keys) == len(values)
        and len(solved.cuts) == len(keys) * solved.rules.banded
        and (counts >= np.isin(solved.forms, [Form.AFFINE, Form.KNOTS])[:, None]).all()
        and not (solved.rules.banded and (counts % 2).any())
        and (classes == 2 or solved.forms.max() < Form.SHIFTED)
    ):
        raise ValueError("its arrays do not fit together")
