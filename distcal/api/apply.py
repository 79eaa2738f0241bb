"""`apply`: a model's probabilities for a table of any size.

One pass checks the scores, and one more maps, sums and writes each piece in a single task.
"""

import json
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from distcal.kernels.arrays import Matrix
from distcal.kernels.sums import weighted_sums
from distcal.pipeline.population import ModelRequest
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress, ignore
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName, locate, locate_if_given, shown, storage_errors
from distcal.tables.output.destination import Destination
from distcal.tables.output.write import Writer, require_writable_as
from distcal.tables.validation.model_inputs import read_features, read_scores
from distcal.version import __version__

if TYPE_CHECKING:
    from distcal.calibrators import Calibrator

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Applied:
    """The record of `apply`, which is also written beside its output."""

    method: str
    model_checksum: str
    engine: str
    rows: int
    skipped_rows: int
    totals_before: dict[str, float]
    totals_after: dict[str, float]
    seconds: float
    warnings: list[str]
    input_fingerprint: str
    version: str
    output: str
    output_parts: list[str] | None = None
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False) + "\n"


@storage_errors()
def apply(
    input: PathName,
    model: Model | PathName,
    output: PathName,
    *,
    summary: PathName | None = None,
    overwrite: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Applied:
    """Write a table again with the model's probabilities added, as `distcal apply` does.

    Classes are matched by name. `options` are as for `run`.
    """
    began = time.perf_counter()
    request = ModelRequest.with_model(input, model, options)
    source, columns = request.source, request.columns
    destination = Destination(locate(output), locate_if_given(summary), overwrite)
    destination.require_free([locate(p) for p in (input, model) if not isinstance(p, Model)])
    require_writable_as(destination.kind, source, columns)

    with destination.staging() as staging, request.population(progress, staging) as population:
        checked, names = population.checked, request.model.features
        features = read_features(checked, names) if names else None
        progress(Progress("mapping and writing"))
        q = read_scores(checked, request.options).view(_mapped, features, population.calibrator)
        writer = Writer(staging.folder, destination.kind, columns, source.from_text)
        totals = checked.scores.view(_totals, q)
        before, after = totals.total(beside=writer.parts(checked, q)).tolist()
        staged = writer.finish(checked.table)
        result = Applied(
            method=request.model.method,
            model_checksum=request.model.checksum,
            engine=q.runner.name,
            rows=checked.scan.rows,
            skipped_rows=checked.skipped_rows,
            totals_before=dict(zip(columns.classes, before, strict=True)),
            totals_after=dict(zip(columns.classes, after, strict=True)),
            seconds=time.perf_counter() - began,
            warnings=population.notes,
            input_fingerprint=f"{checked.scan.fingerprint:016x}",
            version=__version__,
            output=shown(output),
            output_parts=destination.part_names(staged),
        )
        destination.publish(staged, result.to_json())
        return result


def _mapped(scores: Matrix, features: Matrix | None, calibrator: "Calibrator") -> Matrix:
    more = {} if features is None else {"features": features.T}
    return calibrator.predict_proba(scores.T, **more).T


def _totals(scores: Scores, q: Matrix) -> Matrix:
    return np.array([weighted_sums(values, scores.weight) for values in (scores.p, q)])
