"""A data frame's columns are matched by their names. An array's have only their order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError

Names = NDArray[np.object_]


def names_of(table: Any) -> Names | None:
    """The names of a pandas, Polars or Arrow table's columns."""
    names = getattr(table, "column_names" if hasattr(table, "num_columns") else "columns", None)
    return None if names is None else np.array([str(name) for name in names], object)


def require_in_order(names: Names | None, classes: NDArray[Any]) -> None:
    """Refuse to fit columns whose own names contradict the classes that they are given."""
    places = None if names is None else _places_of_classes(names, classes)
    if names is not None and places is not None and places != sorted(places):
        raise InputError(
            f"X's columns are {_listed(names)}, but their classes are taken to be "
            f"{_listed(classes)}. Give `classes` in the columns' order, or reorder the columns."
        )


def fitted_order(
    what: str, given: Names | None, fitted: Names | None, classes: NDArray[Any] | None = None
) -> list[int] | slice:
    """Where each fitted column is among those given: by its name, or else by its class's."""
    if given is None or (fitted is not None and given.tolist() == fitted.tolist()):
        return slice(None)
    places = None if fitted is None else _places(given.tolist(), fitted.tolist())
    if places is None and classes is not None:
        places = _places_of_classes(given, classes)
    if places is not None:
        return places
    if fitted is None or _are_unnamed(given) or _are_unnamed(fitted):
        return slice(None)
    raise InputError(
        f"{what} has the columns {_listed(given)}, but those fitted were {_listed(fitted)}. Rename "
        "them, or give an array with its columns in the fitted order."
    )


def _places_of_classes(names: Names, classes: NDArray[Any]) -> list[int] | None:
    """Columns name their classes if each is a class after one prefix, as `p_dem` is."""
    if _are_unnamed(names):
        return None
    labels = [str(label) for label in classes.tolist()]
    prefixes = (names[0].removesuffix(label) for label in labels if names[0].endswith(label))
    found = (_places(names.tolist(), [prefix + label for label in labels]) for prefix in prefixes)
    return next(filter(None, found), None)


def _places(given: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    place = {name: j for j, name in enumerate(given)}
    return [place[name] for name in wanted] if sorted(place) == sorted(wanted) else None


def _are_unnamed(names: Names) -> bool:
    """pandas numbers the columns that it is given no names for."""
    return all(name == str(j) for j, name in enumerate(names))


def _listed(names: NDArray[Any]) -> str:
    return ", ".join(map(repr, names[:8].tolist())) + ", ..." * (len(names) > 8)
