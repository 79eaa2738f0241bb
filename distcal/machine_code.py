"""Numba's cache on disk, keyed by all the source that a compiled function can reach.

Numba's own key is the function's file alone, but machine code also holds the callees and constants
of other files. Here each file's name has their digest, so no build can load another's code.

Numba uses the first of three folders that it can write to. Here those that it passed over are read
too, so a cache can be filled once and then shared.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from numba.core import config
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile

from distcal.build import is_unchanged, reach_digest

# NUMBA_CACHE_DIR, `__pycache__` and the user's cache. Their names differ between Numba's releases.
_CHOSEN, _INSTALLED, _PERSONAL = CompileResultCacheImpl._locator_classes[:3]


class _Nowhere(_INSTALLED):  # type: ignore[misc, valid-type]
    """What Numba is left with if it can write to none of them."""

    def ensure_cache_path(self) -> None:
        pass


class _FileNames(CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_CHOSEN, _INSTALLED, _PERSONAL, _Nowhere)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.key = reach_digest(function.__module__)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self.key}"


class SourceCache(FunctionCache):  # type: ignore[misc]
    _impl_class = _FileNames

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__
        super().__init__(function)
        names, taken = self._impl, type(self._impl.locator)
        kinds = [_CHOSEN] * bool(config.CACHE_DIR) + [_INSTALLED, _PERSONAL]
        self.read_only = [
            Path(kind(function, inspect.getfile(function)).get_cache_path())
            for kind in takewhile(lambda kind: kind is not taken, kinds)
        ]
        self.writable = None if taken is _Nowhere else Path(self.cache_path)
        # The key stands in for the source's time stamp, which a copy of an install may not keep.
        self._files = [
            IndexDataCacheFile(str(folder), names.filename_base, names.key)
            for folder in filter(None, [*self.read_only, self.writable])
        ]
        self._cache_file = self._files[-1]

    def _load_overload(self, signature: Any, context: Any) -> Any:
        key = self._index_key(signature, context.codegen())
        for file in self._files:
            with suppress(OSError):  # It is closed to this user, or it is not a folder.
                if (stored := file.load(key)) is not None:
                    return self._impl.rebuild(context, stored)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # A process that outlives an upgrade may have imported parts of two builds.
        if self.writable and is_unchanged(self._module):
            self._remove_stale_files()
            super().save_overload(signature, result)

    def _remove_stale_files(self) -> None:
        """Numba gives each package a folder, and begins a file's name with its module's."""
        package = self._module.rpartition(".")[0]
        for path in Path(self.cache_path).glob("*.nb[ic]*"):
            if reach_digest(f"{package}.{path.name.partition('.')[0]}") not in path.name:
                with suppress(OSError):  # Another process removed it, or another user owns it.
                    path.unlink()
