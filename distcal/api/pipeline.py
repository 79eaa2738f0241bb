"""Check, solve, measure: the job itself, wherever the table came from."""

import hashlib
import time
from dataclasses import asdict
from typing import Any

import numpy as np

from distcal.api import findings
from distcal.api.summary import Summary
from distcal.api.verdict import Verdict, conclude, judge, order_notes
from distcal.engines import placement, strata
from distcal.engines.partitions import Partitions
from distcal.engines.placement import Outcome, Setting
from distcal.engines.store import Store
from distcal.kernels.arrays import Matrix, Vector
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.tables.audit import Audit, audit
from distcal.tables.columns import Columns
from distcal.tables.output.write import Writer
from distcal.tables.prepare import prepare
from distcal.tables.source import Table
from distcal.tables.totals.targets import Targets
from distcal.version import __version__

_STEPS = ["merge", "affine", "sample", "cuts", "qp", "dykstra", "admm", "rake"]


class Job:
    """Making one reads and checks the table."""

    def __init__(
        self, table: Table, columns: Columns, targets: Targets, options: Options, observe: Observer
    ) -> None:
        self._began = time.perf_counter()
        self.columns, self.targets, self.options, self._observe = columns, targets, options, observe
        observe(Progress("reading and checking"))
        self.prepared = prepare(table, columns, targets, options)

    @property
    def identity(self) -> dict[str, Any]:
        """All that a solver's saved state depends on."""
        prepared, limits = self.prepared, self.prepared.table.limits
        partitioning = [*prepared.table.sizes, limits.partition_rows, limits.one_task_rows]
        return {
            "the input": f"{prepared.scan.fingerprint:016x}",
            "the targets": _digest(self.targets.in_order_of(self.columns.classes)),
            "the partitions (set by the files and the workers' memory)": _digest(partitioning),
            **{
                f"--{name.replace('_', '-')}": value for name, value in asdict(self.options).items()
            },
        }

    def solve(
        self, store: Store, writer: Writer | None = None
    ) -> tuple[Partitions[Matrix], Summary]:
        prepared, observe = self.prepared, self._observe
        setting = Setting(self.options, prepared.table.limits, store)
        if prepared.strata is None:
            shares = prepared.shares[0]
            q, outcome = placement.solve(prepared.scores, prepared.extent, shares, setting, observe)
            outcomes = {0: outcome}
        else:
            observe(Progress("grouping rows by stratum"))
            q, outcomes = strata.solve(
                prepared.grouping,
                prepared.binned,
                prepared.weights,
                prepared.shares,
                setting,
                observe,
            )

        observe(Progress("measuring and writing" if writer else "measuring"))
        maps = {s: o.evidence.affine for s, o in outcomes.items() if o.evidence.affine}
        whole_map = maps.get(0) if prepared.strata is None else None
        writes = writer.parts(prepared, q, whole_map) if writer else None
        return q, self._summary(outcomes, audit(prepared, q, self.options, maps, writes))

    def _summary(self, outcomes: dict[int, Outcome], audits: dict[int, Audit]) -> Summary:
        prepared, targets, options = self.prepared, self.targets, self.options
        verdicts = {
            s: judge(
                targets.describe(s), found, outcomes[s].evidence, self.columns.classes, options
            )
            for s, found in audits.items()
        }
        measured, counted = (
            findings.guarantees(prepared, audits),
            findings.weighted(prepared, audits),
        )
        status, warnings = conclude(list(verdicts.values()), measured["spread_kept"], options)
        evidence = [outcome.evidence for outcome in outcomes.values()]
        if resumed := [e.resumed_at for e in evidence if e.resumed_at is not None]:
            warnings.insert(0, f"Resumed from a checkpoint that had {sum(resumed):,} sweeps done.")
        path = sorted({step for e in evidence for step in e.path}, key=_STEPS.index)
        distinct = [outcome.distinct_rows for outcome in outcomes.values()]
        unit = prepared.scan.rows / prepared.scan.weight
        bound = sum(outcomes[s].evidence.bound.value for s in counted)
        return Summary(
            status=status,
            solver=path[-1],
            path=path,
            engine=prepared.scores.runner.name,
            partitions=max(outcome.partitions for outcome in outcomes.values()),
            distinct_rows=None if None in distinct else sum(filter(None, distinct)),
            sample_rows=max(e.sample_rows for e in evidence),
            iterations=max(e.sweeps for e in evidence),
            feasibility_sweeps=max(e.feasibility_sweeps for e in evidence),
            gap=max((v.gap for v in verdicts.values() if v.gap is not None), default=None),
            gap_goal=evidence[0].gap_goal,
            cost=unit * sum(found.cost for found in counted.values()),
            lower_bound=None if options.method == "rake" else unit * bound,
            **measured,
            skipped_rows=prepared.skipped_rows,
            order_source=prepared.order_source,
            targets=self._by_class(targets.in_order_of(self.columns.classes)),
            totals_before=self._by_class(
                [a.before.mean * a.before.weight for a in counted.values()]
            ),
            totals_after=self._by_class([a.after.mean * a.after.weight for a in counted.values()]),
            strata=self._strata(outcomes, audits, verdicts) if targets.by else [],
            seconds=time.perf_counter() - self._began,
            warnings=prepared.notes + order_notes(audits.values(), options) + warnings,
            options=asdict(options),
            input_fingerprint=f"{prepared.scan.fingerprint:016x}",
            version=__version__,
        )

    def _strata(
        self, outcomes: dict[int, Outcome], audits: dict[int, Audit], verdicts: dict[int, Verdict]
    ) -> list[dict[str, Any]]:
        totals = self.targets.in_order_of(self.columns.classes)
        weights = self.prepared.scan.stratum_weights
        return [
            {
                "stratum": dict(zip(self.targets.by, self.targets.strata[s], strict=True)),
                "status": verdicts[s].status,
                "solver": outcomes[s].evidence.solver,
                "partitions": outcomes[s].partitions,
                "rows": found.before.rows,
                "iterations": outcomes[s].evidence.sweeps,
                "gap": verdicts[s].gap,
                "max_row_error": found.max_row_error,
                "max_share_error": found.max_share_error,
                "order_violations": found.order_violations,
                "spread_kept": verdicts[s].spread_kept,
                "targets": self._by_class([totals[s]]),
                "totals_before": self._by_class([found.before.mean * weights[s]]),
                "totals_after": self._by_class([found.after.mean * weights[s]]),
            }
            for s, found in audits.items()
        ]

    def _by_class(self, by_stratum: Matrix | list[Vector]) -> dict[str, float]:
        return dict(zip(self.columns.classes, np.sum(by_stratum, axis=0).tolist(), strict=True))


def _digest(numbers: Any) -> str:
    return hashlib.sha256(np.asarray(numbers, dtype="<f8").tobytes()).hexdigest()[:16]
