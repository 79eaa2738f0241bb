"""Questions put to every worker of a joined cluster, with errors that name the one at fault."""

import asyncio
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from distributed import Client

from distcal.errors import DistcalError, InputError, ResourceError
from distcal.execution.dask_runner import cluster_errors
from distcal.storage.redaction import redacted

T = TypeVar("T")

# Each has its package, the words before its value, and where a process keeps that value.
_DISTCAL = [
    ("distcal", "distcal", "distcal:__version__"),
    ("distcal", "distcal build", "distcal.build:BUILD"),
]
_LIBRARIES = [(name, name, f"{name}:__version__") for name in ("pyarrow", "numba")]
_SECONDS_TO_ANSWER = 120  # A lost mount blocks for ever.


@dataclass(frozen=True)
class Workers:
    client: Client

    @contextmanager
    def at_least_one(self, timeout: float) -> Iterator[None]:
        """Wait for a worker. An adaptive cluster starts one only for a task, so hold one open."""
        try:
            with cluster_errors():
                demand = self.client.submit(int, pure=False)
                self.client.wait_for_workers(1, timeout=timeout)
        except TimeoutError as error:
            place = self.client.scheduler_info()["address"]
            raise ResourceError(
                f"The scheduler at {place} had no workers after {timeout:g} s. Start some with "
                f"`dask worker {place}`, or raise --timeout if the cluster starts its own."
            ) from error
        try:
            yield
        finally:
            demand.release()

    def require_same_versions(self) -> None:
        """Compare versions through a standard function, which a worker without distcal can load."""
        for package, words, attribute in _DISTCAL + _LIBRARIES:
            ours = pkgutil.resolve_name(attribute)
            found = self._run(pkgutil.resolve_name, attribute)
            if wrong := [who for who, theirs in found.items() if theirs != ours]:
                raise _mismatch(self.named(wrong), package, words, found[wrong[0]], ours)
        for package, words, attribute in _DISTCAL:  # The scheduler unpacks every graph of tasks.
            try:
                with cluster_errors():
                    theirs = self.client.run_on_scheduler(pkgutil.resolve_name, attribute)
            except (ImportError, AttributeError) as error:
                theirs = error
            if theirs != (ours := pkgutil.resolve_name(attribute)):
                raise _mismatch("The scheduler", package, words, theirs, ours)

    def ask(self, task: str, function: Callable[..., T], *args: Any) -> dict[str, T]:
        """Return each worker's answer, by its address. `task` completes "The worker cannot"."""
        answers = self._run(_off_the_loop, function, *args)
        if failed := [who for who, answer in answers.items() if isinstance(answer, Exception)]:
            error = answers[failed[0]]
            kind = InputError if isinstance(error, InputError) else ResourceError
            raise kind(f"{self.named(failed)} cannot {task}. {redacted(str(error))}")
        return answers

    def named(self, addresses: list[str]) -> str:
        first, *others = addresses
        name = self._members().get(first, {}).get("name", first)
        who = f"The worker {first}" if name == first else f"The worker {name} at {first}"
        return f"{who} (and {len(others):,} more)" if others else who

    def _run(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        with cluster_errors():
            answers = self.client.run(function, *args, on_error="return")
        # A job outlives a worker, so one that has left is no obstacle.
        silent = [who for who, answer in answers.items() if isinstance(answer, OSError)]
        if silent and (stuck := sorted(self._members().keys() & silent)):
            raise ResourceError(f"{self.named(stuck)} does not answer. Restart it, and run again.")
        return {who: answers[who] for who in sorted(answers.keys() - silent)}

    def _members(self) -> dict[str, dict[str, Any]]:
        with cluster_errors():
            return dict(self.client.scheduler_info(n_workers=-1)["workers"])


def _mismatch(who: str, package: str, words: str, theirs: object, ours: str) -> InputError:
    if isinstance(theirs, Exception):
        has = f"cannot import {package} ({redacted(str(theirs))})"
    else:
        has = f"has {words} {theirs}"
    return InputError(
        f"{who} {has}, but this process has {words} {ours}. Install the same {package} on both, "
        "and restart them."
    )


async def _off_the_loop(function: Callable[..., T], *args: Any) -> T | DistcalError:
    """Call in a thread, and return failures, so that an OSError can only mean a silent worker."""
    try:
        return await asyncio.wait_for(asyncio.to_thread(function, *args), _SECONDS_TO_ANSWER)
    except DistcalError as error:
        return error
    except TimeoutError:
        return ResourceError("Its storage does not answer. Run again once it does.")
    except PermissionError as error:
        return InputError(f"{error.strerror}: give its user access.")
    except OSError as error:
        return ResourceError(f"Storage failed: {error}.")
