"""The steps of `weights`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from distcal.job.files import Files, Page
from distcal.job.lifecycle import Job
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.report.weights import weights_page
from distcal.storage.journals import Store
from distcal.tables.formats.source import Table
from distcal.tables.output.write import Writer
from distcal.totals.arguments import TotalsArguments
from distcal.weighting.census import take_census
from distcal.weighting.mean_weight import at_mean_weight
from distcal.weighting.measuring import histogram_edges, weigh
from distcal.weighting.method import WeightingOptions
from distcal.weighting.settling import settle_totals
from distcal.weighting.solving import solve
from distcal.weighting.summarising import summarise_weights
from distcal.weighting.summary import WeightsSummary
from distcal.weighting.survey import SurveyColumns

OPTIONS = (
    *("weight", "by", "output_prefix", "on_bad_row", "rescale_targets", "tol", "partition_rows"),
    *("separator", "decimal", "encoding", "sheet"),
)
"""The fields of `Options` that apply."""


class WeightsJob(Job[WeightsSummary]):
    record_type = WeightsSummary

    def __init__(
        self,
        table: str,
        names: Sequence[str],
        totals: TotalsArguments,
        method: WeightingOptions,
        options: Options,
        observe: Observer,
    ) -> None:
        self._margins, self._method = totals.for_weights(table, names, options), method
        chosen = options.weight, method.replicates, options.output_prefix
        self._survey = SurveyColumns.match(table, names, self._margins, *chosen)
        self.columns, self.options, self.observe = self._survey.plain, options, observe
        self._page: Page | None = None

    @property
    def width(self) -> int:
        return 2 + len(self._survey.results) + len(self._survey.numeric)

    @property
    def facts(self) -> Any:
        return [self._settings, *(margin.facts for margin in self._margins)]

    def reserve(self, files: Files, reused: WeightsSummary | None) -> None:
        self._page = files.page(reused)

    def check(self, table: Table) -> None:
        self.observe(Progress("reading and checking"))
        self._census = take_census(table, self._survey, self._margins, self.options.on_bad_row)
        self._totals = settle_totals(self._margins, self._census, self.options.rescale_targets)
        if self._survey.weight is None:
            self._census = at_mean_weight(self._census, self._totals)

    def fit(self, store: Store) -> None:
        self._map = solve(self._census, self._totals, self._method, self.options.tol, self.observe)

    def apply(self, writer: Writer | None) -> WeightsSummary:
        self.observe(Progress("measuring and writing" if writer else "measuring"))
        census, solved = self._census, self._map
        # Weights that are not written are kept for the caller.
        self.q = (census.rows.view if writer else census.rows.map)(solved.weights)
        writes = (
            writer.every_row(census.table, census.inputs, self.q, census.distinct_rows)
            if writer
            else None
        )
        scales = len(self._totals.sizes), solved.link, histogram_edges(solved.span)
        found = census.rows.view(weigh, self.q, *scales).total(beside=writes)
        return summarise_weights(census, self._totals, solved, found, self._settings)

    def finish(self, files: Files, record: WeightsSummary) -> None:
        if self._page is not None:
            self._page.write(weights_page(files.request.source.name, record.to_dict()), record)

    @property
    def _settings(self) -> dict[str, Any]:
        """As keywords that would ask for the same again."""
        bounds = self._method.bounds
        own = asdict(self._method) | {"bounds": bounds and list(bounds)}
        return own | {name: getattr(self.options, name) for name in OPTIONS}
