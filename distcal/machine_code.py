"""Numba's cache on disk, keyed by all the source that a compiled function can reach.

Numba's own key is the function's file alone, but machine code also holds the callees and constants
of other files. Here each file's name has their digest, so no build can load another's code.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache

from distcal.build import is_unchanged, reach_digest


class _FileNames(CompileResultCacheImpl):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        self._key = reach_digest(function.__module__)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self._key}"


class SourceCache(FunctionCache):  # type: ignore[misc]
    _impl_class = _FileNames

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__
        super().__init__(function)

    def save_overload(self, signature: Any, result: Any) -> None:
        # A process that outlives an upgrade may have imported parts of two builds.
        if is_unchanged(self._module):
            self._remove_stale_files()
            super().save_overload(signature, result)

    def _remove_stale_files(self) -> None:
        """Numba gives each package a folder, and begins a file's name with its module's."""
        package = self._module.rpartition(".")[0]
        for path in Path(self.cache_path).glob("*.nb[ic]*"):
            if reach_digest(f"{package}.{path.name.partition('.')[0]}") not in path.name:
                with suppress(OSError):  # Another process removed it, or another user owns it.
                    path.unlink()
