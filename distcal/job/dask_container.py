"""A Dask DataFrame as pieces, and results as a Dask DataFrame, without leaving the cluster."""

from collections.abc import Sequence
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from distcal.errors import InputError
from distcal.execution.dask_runner import DaskRunner
from distcal.execution.partitions import Partitions
from distcal.execution.runner import Runner
from distcal.execution.sizing import Limits, even_spans
from distcal.job.containers import NAME, WEIGHTS, Container, frame_to_arrow, frame_with_results
from distcal.kernels.arrays import Matrix
from distcal.tables.formats.source import ArrowPiece, Table
from distcal.tables.validation.columns import Columns


class DaskContainer(Container):
    def __init__(self, frame: dd.DataFrame) -> None:
        self._frame = frame
        self.names = [str(name) for name in frame.columns]

    def open(self, runner: Runner, columns: Columns, weights: Any, limits: Limits) -> Table:
        frame = self._frame
        if isinstance(weights, dd.Series):
            frame = frame.assign(**{WEIGHTS: weights})
        elif weights is not None:
            raise InputError(
                "For a Dask table, `weights` must be a column's name or a Dask Series."
            )
        # Computed once and kept: after a shuffle, a second computation may order rows otherwise.
        if isinstance(runner, DaskRunner):
            parts = [runner.adopt(future) for future in runner.client.compute(frame.to_delayed())]
        else:
            parts = [part.compute() for part in frame.to_delayed()]
        self._parts: Partitions[pd.DataFrame] = Partitions(runner, parts)
        self._spans = [even_spans(rows, limits.partition_rows) for rows in self._parts.collect(len)]
        pieces = self._parts.like(
            runner.call(_piece, part, columns.inputs, *span)
            for part, spans in zip(parts, self._spans, strict=True)
            for span in spans
        )
        sizes = [length for spans in self._spans for _, length in spans]
        return Table(
            NAME, frame_to_arrow(frame._meta, columns.inputs).schema, pieces, sizes, limits
        )

    def results(self, q: Partitions[Matrix], columns: Columns) -> tuple[Any, Any]:
        chunks = iter(q.parts)
        grouped = q.like([next(chunks) for _ in spans] for spans in self._spans)
        joined = self._parts.map(_joined, grouped, columns).parts
        meta = _joined(self._frame._meta, [], columns)
        divisions = self._frame.divisions if self._frame.known_divisions else None
        if isinstance(q.runner, DaskRunner):
            table = dd.from_delayed(
                [ref.future() for ref in joined], meta, divisions, verify_meta=False
            )
        else:
            frames = [ref.get() for ref in joined]
            table = dd.from_map(pd.DataFrame, frames, meta=meta, divisions=divisions)
        return table[columns.results], table


def _piece(frame: pd.DataFrame, names: Sequence[str], start: int, length: int) -> ArrowPiece:
    return ArrowPiece(frame_to_arrow(frame.iloc[start : start + length], names))


def _joined(frame: pd.DataFrame, chunks: list[Matrix], columns: Columns) -> pd.DataFrame:
    kept = [*range(len(columns.results)), -1][: len(columns.added)]
    q = np.hstack([np.empty((len(kept), 0)), *(chunk[kept] for chunk in chunks)])
    return frame_with_results(frame.drop(columns=WEIGHTS, errors="ignore"), q, columns)
