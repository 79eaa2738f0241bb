"""The steps of `weights`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from distcal.errors import InputError
from distcal.job.files import Files, Page
from distcal.job.lifecycle import Job
from distcal.kernels.arrays import Vector
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.report.weights import weights_page
from distcal.storage.journals import Store
from distcal.tables.formats.source import Table
from distcal.tables.output.write import Writer
from distcal.tables.validation.columns import require_results_absent
from distcal.totals.each import Each
from distcal.totals.margin import Margin
from distcal.weighting.census import read_inputs, take_census
from distcal.weighting.columns import SurveyColumns
from distcal.weighting.design import Design
from distcal.weighting.estimating import Estimates, Questions
from distcal.weighting.households import gather
from distcal.weighting.mean_weight import at_mean_weight, growth
from distcal.weighting.measuring import histogram_edges, weigh
from distcal.weighting.method import USUAL_REPLICATES, WeightingOptions
from distcal.weighting.settling import settle_totals
from distcal.weighting.solving import solve
from distcal.weighting.summarising import summarise_weights
from distcal.weighting.summary import WeightsSummary

OPTIONS = (
    *("weight", "by", "each", "output_prefix", "on_bad_row", "rescale_targets", "tol", "seed"),
    *("partition_rows", "separator", "decimal", "encoding", "sheet"),
)
"""The fields of `Options` that apply."""


class WeightsJob(Job[WeightsSummary]):
    record_type = WeightsSummary

    def __init__(
        self,
        table: str,
        names: Sequence[str],
        margins: Sequence[Margin],
        method: WeightingOptions,
        options: Options,
        observe: Observer,
    ) -> None:
        """`margins` are as `TotalsArguments.for_weights` gives them."""
        if margins[-1].households and method.household is None:
            raise InputError(
                "--household-margin needs --household, the column that names each one."
            )
        self._margins, self._method, self._names = margins, method, names
        self._each = Each.named(table, names, options.each)
        self._survey = SurveyColumns.match(
            table, names, margins, self._each.columns, method, options
        )
        self.columns, self.options, self.observe = self._survey.plain, options, observe
        self._page: Page | None = None

    @property
    def width(self) -> int:
        survey, method = self._survey, self._method
        made = method.replicate_count or USUAL_REPLICATES
        made *= bool(method.make_replicates and not method.estimate)
        of_households = sum(margin.households for margin in self._margins)
        return (
            2 + len(survey.results + survey.numeric) + len(survey.estimated) + made + of_households
        )

    @property
    def facts(self) -> Any:
        return [self._settings, *([margin.households, margin.facts] for margin in self._margins)]

    def reserve(self, files: Files, reused: WeightsSummary | None) -> None:
        self._page = files.page(reused)

    def check(self, table: Table) -> None:
        self.observe(Progress("reading and checking"))
        survey, method, options, design = self._survey, self._method, self.options, None
        inputs, margins = read_inputs(table, survey), self._each.margins(self._margins, table)
        if method.make_replicates:
            design = Design.of(table, inputs, survey, method, options.seed)
            survey = survey.with_made(len(design.scheme.scales))
            self.columns = survey.plain
            require_results_absent(table.name, self._names, self.columns)
        self._questions = Questions.of(table, inputs, survey) if survey.estimated else None
        self._answers = inputs.view(self._questions.answers) if self._questions else None
        census = take_census(table, inputs, survey, margins, method, design, options.on_bad_row)
        self._gathering = None
        if survey.household is not None:
            self.observe(Progress("gathering households"))
            census, self._gathering = gather(census, self._answers)
            self._answers = self._gathering.answers
        self._totals = settle_totals(census, options.rescale_targets)
        self._census = at_mean_weight(census, self._totals) if survey.weight is None else census

    def fit(self, store: Store) -> None:
        self._map = solve(self._census, self._totals, self._method, self.options.tol, self.observe)

    def apply(self, writer: Writer | None) -> WeightsSummary:
        census, solved, estimates = self._census, self._map, self._estimates()
        self.observe(Progress("measuring and writing" if writer else "measuring"))
        rows, self.q = census.rows, census.rows.view(solved.weights)
        if self._gathering is not None:
            rows, self.q = self._gathering.weighted(census, solved)
        writes = None
        if writer is None:  # Weights that are not written are kept for the caller.
            self.q = self.q.kept()
        else:
            writes = writer.every_row(census.table, census.inputs, self.q, census.distinct_rows)
        typical = self._typical_weights()
        scales = typical, solved.link, histogram_edges(solved.span)
        found = rows.view(weigh, self.q, *scales).total(beside=writes)
        return summarise_weights(
            census, self._totals, solved, found, typical, estimates, self._settings
        )

    def finish(self, files: Files, record: WeightsSummary) -> None:
        if self._page is not None:
            self._page.write(weights_page(files.request.source.name, record.to_dict()), record)

    def _estimates(self) -> Estimates | None:
        if self._questions is None or self._answers is None:
            return None
        self.observe(Progress("estimating"))
        census, scale = self._census, self._method.replicate_scale
        scales = None if scale is None else np.full(len(census.columns.given), scale)
        scales = census.design.scheme.scales if census.design else scales
        return self._questions.estimate(census.units, self._answers, self._map, scales)

    def _typical_weights(self) -> Vector:
        strata = self._totals.spans[0]
        sizes = self._census.before[strata] * growth(self._census, self._totals)
        rows: Vector = self._census.counts[strata].clip(1)
        return np.where(sizes > 0, sizes, 1.0) / rows

    @property
    def _settings(self) -> dict[str, Any]:
        """As keywords that would ask for the same again."""
        return asdict(self._method) | {name: getattr(self.options, name) for name in OPTIONS}
