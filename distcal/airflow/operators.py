"""`distcal run`, `verify` and `weights` as tasks."""

import hashlib
import os
import posixpath
import re
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException
from airflow.sdk.log import mask_secret

from distcal.airflow.child import Child, Exit, arguments
from distcal.cli.configurable import read_job
from distcal.cli.job_file import Settings
from distcal.errors import DistcalError, InputError, ResourceError
from distcal.storage.leftovers import discard_idle
from distcal.storage.paths import Location, PathName, discard, locate, shown
from distcal.storage.records import LONG_LISTS
from distcal.tables.output.destination import Destination

_WORTH_A_RETRY = {ResourceError.exit_status, 128 + signal.SIGINT, 128 + signal.SIGTERM}
_UNCONVERGED = {3: "It reached the iteration limit.", 4: "The result is flattened."}
_UNWEIGHTED = {3: "The weights miss a total.", 4: "Some weights are negative."}
# After these, distcal tells its user to go on from the checkpoint.
_RESUMABLE = {3, ResourceError.exit_status}
_CHECKPOINT_NAME = re.compile(r"\.distcal-[0-9a-f]{16}")
_DAYS_KEPT = 7
# An XCom is a row of Airflow's database, and there may be a million strata.
_LONG_LISTS = {*LONG_LISTS, "output_parts"}


class _DistcalOperator(BaseOperator):
    template_fields: Sequence[str] = ("targets_path", "output_path", "config", "options", "python")
    template_fields_renderers = {"options": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        targets_path: PathName | None = None,
        output_path: PathName | None = None,  # `output` is Airflow's name for a task's XCom.
        config: PathName | None = None,
        options: Mapping[str, Any] | None = None,
        python: PathName | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.targets_path = targets_path
        self.output_path = output_path
        self.config = config
        self.options = {} if options is None else options
        self.python = python

    def _do_render_template_fields(self, *args: Any, **kwargs: Any) -> None:
        """Airflow stores and shows what was rendered, so it must learn which URLs hold secrets.

        A mapped task calls only this method, and never `render_template_fields`.
        """
        super()._do_render_template_fields(*args, **kwargs)
        fields = [getattr(self, name) for name in self.template_fields]
        given = [self.options.get(name) or [] for name in ("margin", "household_margin")]
        margins = [m for own in given for m in (own.values() if isinstance(own, Mapping) else own)]
        files = [str(margin).partition("=")[2] for margin in margins if "=" in str(margin)]
        for value in [*fields, *self.options.values(), *margins, *files]:
            if isinstance(value, str) and shown(value) != value:
                mask_secret(value)

    def on_kill(self) -> None:
        self._child.stop()

    @cached_property
    def _child(self) -> Child:
        return Child()

    def _job(self, command: str, **paths: PathName | None) -> Settings:
        given = {**self.options, **{k: v for k, v in paths.items() if v is not None}}
        given = {name: value for name, value in given.items() if value is not None}
        job = read_job(self.config, command, **given) if self.config else given
        sources = "margin", "margins", "household_margin", "population"
        served = {"targets", "margins"} if any(map(job.get, sources)) else set()
        if missing := [name for name in paths if name not in job.keys() | served]:
            raise InputError(f"Give {missing[0]}_path to the operator, or set it in the job file.")
        return job

    def _run(self, command: str, job: Settings) -> Exit:
        python = os.fspath(self.python or sys.executable)
        return self._child.run(python, arguments(command, job), self.log.info)


class CalibrateOperator(_DistcalOperator):
    """Calibrate a table, and return the summary without its lists of strata and parts.

    `config` is a job file. The three paths override it, and so does `options`, which holds any
    other keywords of `distcal.run`. `python` is the interpreter whose distcal matches the
    cluster's, by default Airflow's own. All are templated, and None leaves a setting alone.
    """

    template_fields: Sequence[str] = ("input_path", *_DistcalOperator.template_fields)

    def __init__(self, *, input_path: PathName | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_path = input_path

    def execute(self, context: Context) -> dict[str, Any]:
        with _bad_input_is_final():
            job = self._job(
                "run", input=self.input_path, targets=self.targets_path, output=self.output_path
            )
            if "dry_run" in job:
                raise InputError("dry_run makes no table. Try it from the command line.")
            job = {"reuse": True, **job, "checkpoint": _checkpoint_of(job)}
            folder, exited = locate(job["checkpoint"]), None
            try:
                exited = self._resume(job, folder)
            finally:  # Airflow's timeout is an exception.
                self._tidy(folder, _may_resume(exited, context))
            _require_success(exited)
            return _brief_summary(job)

    def _resume(self, job: Settings, folder: Location) -> Exit:
        inherited = folder.exists()
        exited = self._run("run", job)
        refused = exited.status == InputError.exit_status and folder.name in exited.complaint
        if inherited and refused:
            self.log.warning("That checkpoint is of no use to this job, which starts afresh.")
            discard(folder)
            exited = self._run("run", job)
        return exited

    def _tidy(self, folder: Location, is_wanted: bool) -> None:
        """Keep or delete this task's checkpoint, and clear those beside it that were abandoned."""
        with suppress(OSError, DistcalError):  # The storage may be what failed.
            if not is_wanted:
                discard(folder)
            elif folder.exists():
                self.log.info(
                    f"The checkpoint {folder} is kept for {_DAYS_KEPT} days. If this task is "
                    "retried or cleared, it goes on from there, unless the job has changed."
                )
        for old in discard_idle(folder.parent, _CHECKPOINT_NAME, _DAYS_KEPT * 24 * 3600):
            self.log.info(f"Deleted the checkpoint {old}, unused for {_DAYS_KEPT} days.")


class VerifyOperator(_DistcalOperator):
    """Measure a written table afresh, and fail for good if a guarantee is broken.

    The arguments are those of `CalibrateOperator`, with the options of `distcal.verify`.
    """

    def execute(self, context: Context) -> None:
        with _bad_input_is_final():
            job = self._job("verify", targets=self.targets_path, output=self.output_path)
            _require_success(self._run("verify", job))


class WeightsOperator(_DistcalOperator):
    """Calibrate a survey's weights, and return the summary without its long lists.

    The arguments are those of `CalibrateOperator`, with `margins_path` in place of `targets_path`,
    and the options of `distcal.weights`.
    """

    template_fields: Sequence[str] = (
        "input_path",
        "margins_path",
        *_DistcalOperator.template_fields,
    )

    def __init__(
        self,
        *,
        input_path: PathName | None = None,
        margins_path: PathName | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.input_path = input_path
        self.margins_path = margins_path

    def execute(self, context: Context) -> dict[str, Any]:
        with _bad_input_is_final():
            if self.targets_path is not None:
                raise InputError("Weights have no targets. Give margins_path instead.")
            job = self._job(
                "weights", input=self.input_path, margins=self.margins_path, output=self.output_path
            )
            _require_success(self._run("weights", {"reuse": True, **job}), _UNWEIGHTED)
            return _brief_summary(job)


def _brief_summary(job: Settings) -> dict[str, Any]:
    written = Destination.of(job["output"], job.get("summary"))
    if (summary := written.stored_summary()) is None:
        raise AirflowException(f"The summary of {written.output} cannot be read.")
    return {name: value for name, value in summary.items() if name not in _LONG_LISTS}


def _checkpoint_of(job: Settings) -> str:
    """Name a checkpoint folder for this output alone, which the operator may therefore delete.

    It is built as text, since a `Location` would not give its URL's password to the command.
    """
    digest = hashlib.sha256(os.fsencode(shown(locate(job["output"])))).hexdigest()[:16]
    parent = job.get("checkpoint") or posixpath.dirname(str(job["output"]).rstrip("/"))
    return posixpath.join(parent, f".distcal-{digest}")


def _is_worth_a_retry(exited: Exit) -> bool:
    return exited.status in _WORTH_A_RETRY or exited.status < 0


def _may_resume(exited: Exit | None, context: Context) -> bool:
    """Whether a later try may want the checkpoint. There is no `exited` after a timeout."""
    if exited is not None and exited.status in _RESUMABLE:
        return True
    has_retries = context["ti"].try_number <= context["ti"].max_tries
    return has_retries and (exited is None or _is_worth_a_retry(exited))


def _require_success(exited: Exit, causes: Mapping[int, str] = _UNCONVERGED) -> None:
    if exited.status == 0:
        return
    cause = exited.complaint or causes.get(exited.status, "Its output is above.")
    message = f"distcal exited with status {exited.status}. {cause}"
    if _is_worth_a_retry(exited):
        raise AirflowException(message)
    raise AirflowFailException(message)


@contextmanager
def _bad_input_is_final() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise AirflowFailException(str(error)) from None
