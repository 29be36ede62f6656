"""Limits BLAS to one thread, whether a library's thread count is per process or per calling thread."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class BlasThreadLimiter:
    """A re-entrant limit of one BLAS thread.

    The thread count is per process in OpenBLAS with pthreads, and per thread in MKL and OpenBLAS with OpenMP.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_loaded = False
        self._per_process_libraries: list[Any] = []
        self._per_thread_libraries: list[Any] = []
        self._caller_count = 0
        self._original_process_counts: list[int] = []

    def _load_libraries(self) -> None:
        import scipy.linalg  # noqa: F401  (loads the BLAS that the kernels call)
        from threadpoolctl import ThreadpoolController

        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            is_per_thread = library.info(debugging_info=True)["thread_limit_scope"] == "current_thread"
            (self._per_thread_libraries if is_per_thread else self._per_process_libraries).append(library)
        self._is_loaded = True

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        """Limit BLAS to one thread within the block.

        Each caller restores its own thread's counts. The last of overlapping callers restores the per-process counts.
        """
        with self._lock:
            if not self._is_loaded:
                self._load_libraries()
            if not self._caller_count:
                self._original_process_counts = _limit_to_one_thread(self._per_process_libraries)
            self._caller_count += 1
        original_thread_counts = _limit_to_one_thread(self._per_thread_libraries)
        try:
            yield
        finally:
            _set_thread_counts(self._per_thread_libraries, original_thread_counts)
            with self._lock:
                self._caller_count -= 1
                if not self._caller_count:
                    _set_thread_counts(self._per_process_libraries, self._original_process_counts)

    def limit_worker_thread(self) -> None:
        """Apply the limit for the lifetime of a pool worker, which does not inherit per-thread counts."""
        _limit_to_one_thread(self._per_thread_libraries)


def _limit_to_one_thread(libraries: Sequence[Any]) -> list[int]:
    """Set each library to one thread, and return the previous thread counts."""
    previous_counts = [library.num_threads for library in libraries]
    _set_thread_counts(libraries, [1] * len(libraries))
    return previous_counts


def _set_thread_counts(libraries: Sequence[Any], thread_counts: Sequence[int]) -> None:
    for library, thread_count in zip(libraries, thread_counts):
        library.set_num_threads(thread_count)
        # Only the thread that set OpenBLAS's process-wide count can change it, until it releases control.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()
