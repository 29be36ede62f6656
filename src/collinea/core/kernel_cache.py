"""The disk cache of compiled kernels.

numba validates a cached kernel against the kernel's own file only, although helpers and constants from other modules
are compiled into it. This cache is keyed on that file, on all package modules that it imports, and on the host CPU.
"""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from llvmlite.binding import get_host_cpu_features
from numba.core.caching import CompileResultCacheImpl, FunctionCache

_IMPORT_ROOT = Path(__file__).parents[2]
_PACKAGE_IMPORT = re.compile(r"\n(?:from|import) (collinea[\w.]*)(?: import (\([^)]*\)|.*))?")
"""Captures the module and the names of a top-level import. Parsing with `ast` would slow every start-up."""
_CPU_FEATURES = get_host_cpu_features().flatten()


@cache
def _read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@cache
def _find_module_file(module: str) -> Path | None:
    """Return the source file of a dotted name, or None if the name is not a module."""
    stem = _IMPORT_ROOT.joinpath(*module.split("."))
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)


@cache
def find_imported_files(path: Path) -> frozenset[Path]:
    """Return the source files of the package modules that the file at `path` imports at its top level."""
    modules = set()
    for module, names in _PACKAGE_IMPORT.findall("\n" + _read_source(path)):
        modules.add(module)
        if (file := _find_module_file(module)) and file.name == "__init__.py":
            modules.update(f"{module}.{name}" for name in re.findall(r"\w+", names))
    return frozenset(filter(None, map(_find_module_file, modules)))


@cache
def compute_source_digest(path: Path) -> str:
    """Hash the file at `path` and all package modules that it imports, directly or transitively."""
    visited: set[Path] = set()
    pending = {path}
    while pending:
        visited |= pending
        pending = {imported for file in pending for imported in find_imported_files(file)} - visited
    sources = "\0".join(_read_source(file) for file in sorted(visited, key=str))
    return hashlib.sha256(sources.encode()).hexdigest()[:16]


class _DigestNamedCacheImpl(CompileResultCacheImpl):  # type: ignore[misc]
    """Puts the source digest in each file name, so that two versions of a kernel never share a file."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source_digest = compute_source_digest(Path(inspect.getfile(function)))
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"{fullname}-{self._source_digest}", abiflags)


class KernelCache(FunctionCache):  # type: ignore[misc]
    """A numba cache that recompiles, instead of raising, when a cache file is truncated or the disk is full."""

    _impl_class = _DigestNamedCacheImpl

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except EOFError, OSError, UnpicklingError:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            _remove_stale_files(Path(self.cache_path), Path(inspect.getfile(self._py_func)).parent)
        with suppress(EOFError, OSError, UnpicklingError):
            super().save_overload(*arguments)

    def _index_key(self, *arguments: Any) -> tuple[Any, ...]:
        # numba's key has the target CPU, which NUMBA_CPU_NAME overrides. Vector widths are derived from the host CPU.
        return (*super()._index_key(*arguments), _CPU_FEATURES)


@cache
def _remove_stale_files(cache_directory: Path, source_directory: Path) -> None:
    """Delete the cache files of modules that have changed or no longer exist, once for each process."""
    for cache_file in cache_directory.glob("*.nb[ic]"):
        source_file = source_directory / f"{cache_file.name.partition('.')[0]}.py"
        if not source_file.is_file() or compute_source_digest(source_file) not in cache_file.name:
            cache_file.unlink(missing_ok=True)
