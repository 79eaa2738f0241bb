"""The stages of weighting a survey, in order, wherever its table came from."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.pipeline.weighting.census import take_census
from distcal.pipeline.weighting.mean_weight import at_mean_weight
from distcal.pipeline.weighting.measuring import histogram_edges, weigh
from distcal.pipeline.weighting.method import Weighting
from distcal.pipeline.weighting.population import as_known
from distcal.pipeline.weighting.solving import solve
from distcal.pipeline.weighting.summarising import summarise_weights
from distcal.pipeline.weighting.summary import WeightsSummary
from distcal.pipeline.weighting.survey import SurveyColumns
from distcal.progress import Observer, Progress
from distcal.tables.formats.source import Table
from distcal.tables.output.write import Writer
from distcal.totals.arguments import TotalsArguments
from distcal.totals.margin import Margin

OPTIONS = (
    *("weight", "by", "output_prefix", "on_bad_row", "rescale_targets", "tol", "partition_rows"),
    *("separator", "decimal", "encoding", "sheet"),
)
"""The fields of `Options` that apply."""


@dataclass(frozen=True)
class WeightsJob:
    """What is asked, matched to a table's columns before any row is read."""

    margins: list[Margin]
    columns: SurveyColumns
    asked: Weighting
    options: Options

    @classmethod
    def of(
        cls,
        table: str,
        names: Sequence[str],
        given: TotalsArguments,
        asked: Weighting,
        options: Options,
    ) -> "WeightsJob":
        margins = given.for_weights(table, names, options)
        chosen = options.weight, asked.replicates, options.output_prefix
        return cls(margins, SurveyColumns.match(table, names, margins, *chosen), asked, options)

    @property
    def settings(self) -> dict[str, Any]:
        """As keywords that would ask for the same again."""
        own = asdict(self.asked) | {"bounds": self.asked.bounds and list(self.asked.bounds)}
        return own | {name: getattr(self.options, name) for name in OPTIONS}


def weight_survey(
    table: Table, survey: WeightsJob, observe: Observer, writer: Writer | None = None
) -> tuple[Partitions[Matrix], WeightsSummary]:
    began, options = time.perf_counter(), survey.options

    # 1. Read and check the rows, and sum their weights into cells.
    observe(Progress("reading and checking"))
    census = take_census(table, survey.columns, survey.margins, options.on_bad_row)
    if writer:
        writer.admit(table)

    # 2. Turn the margins into counts that agree, and 3. solve.
    known = as_known(survey.margins, census, options.rescale_targets)
    if survey.columns.weight is None:
        census = at_mean_weight(census, known)
    solved = solve(census, known, survey.asked, options.tol, observe)

    # 4. Measure and 5. write, in one pass. Weights that are not written are kept for the caller.
    observe(Progress("measuring and writing" if writer else "measuring"))
    weights = census.rows.view(solved.weights) if writer else census.rows.map(solved.weights)
    writes = (
        writer.every_row(table, census.inputs, weights, census.distinct_rows) if writer else None
    )
    scales = len(known.sizes), solved.link, histogram_edges(solved.span)
    found = census.rows.view(weigh, weights, *scales).total(beside=writes)

    seconds = time.perf_counter() - began
    return weights, summarise_weights(census, known, solved, found, survey.settings, seconds)
