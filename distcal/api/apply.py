"""`apply`: a model's probabilities for a table of any size.

One pass checks the scores, and one more maps, sums and writes each piece in a single task.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from distcal.pipeline.new_rows import MapRequest
from distcal.pipeline.population import ModelRequest, Outcome
from distcal.progress import Observer, Progress, ignore
from distcal.storage.map_file import TotalsModel
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName, locate, shown, storage_errors
from distcal.tables.output.destination import Destination
from distcal.tables.output.partitioning import Keys
from distcal.tables.output.write import Writer, require_writable_as
from distcal.version import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Applied(Outcome):
    """The record of `apply`, which is also written beside its output."""

    method: str
    model_checksum: str
    engine: str
    rows: int
    skipped_rows: int
    seconds: float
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
    model: Model | TotalsModel | PathName,
    output: PathName,
    *,
    partition_by: str | Sequence[str] | None = None,
    summary: PathName | None = None,
    overwrite: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Applied:
    """Write a table again with the model's probabilities added, as `distcal apply` does.

    `model` is a fitted calibrator or a run's saved map. Classes are matched by name. `options` are
    as for `run`, and a saved map supplies the run's own for reading a table.
    """
    began = time.perf_counter()
    inputs = [locate(p) for p in (input, model) if not isinstance(p, Model | TotalsModel)]
    model = model if isinstance(model, Model | TotalsModel) else Model.read(model)
    request: MapRequest | ModelRequest
    if isinstance(model, TotalsModel):
        request = MapRequest.with_model(input, model, options)
    else:
        request = ModelRequest.with_model(input, model, options)
    source, columns = request.source, request.columns
    destination = Destination.of(output, summary, overwrite, partition_by)
    destination.require_free(inputs)
    require_writable_as(destination.kind, source, columns)
    keys = Keys.of(destination.partition_by, source, columns)

    with destination.staging() as staging, request.mapped(progress, staging) as rows:
        checked = rows.checked
        progress(Progress("mapping and writing"))
        writer = Writer(staging.folder, destination.kind, columns, source.from_text, keys)
        measured = rows.measured(beside=writer.parts(checked, rows.q))
        measured.warnings.extend(writer.notes)
        staged = writer.finish(checked.table)
        result = Applied(
            method=model.method,
            model_checksum=model.checksum,
            engine=rows.q.runner.name,
            rows=checked.scan.rows,
            skipped_rows=checked.skipped_rows,
            **vars(measured),
            seconds=time.perf_counter() - began,
            input_fingerprint=f"{checked.scan.fingerprint:016x}",
            version=__version__,
            output=shown(output),
            output_parts=destination.part_names(staged),
        )
        destination.publish(staged, result.to_json())
        return result
