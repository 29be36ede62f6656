"""A progress bar on standard error, shown only once work has run longer than an initial delay."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from collinea.parallel import ProgressCallback

_INITIAL_DELAY_SECONDS = 0.7
_LOG_INTERVAL_SECONDS = 5.0


class _ProgressDisplay:
    """A thread-safe progress callback: a bar on a terminal, and periodic log lines otherwise."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_output_time = time.monotonic() + _INITIAL_DELAY_SECONDS
        self._display: Any = None
        self._tasks: dict[str, Any] = {}
        self._is_closed = False

    def __call__(self, label: str, completed_count: int, total: int | None) -> None:
        with self._lock:
            if self._is_closed or time.monotonic() < self._next_output_time:
                return
            display = self._display or self._start_display()
            if not display.console.is_terminal:
                if 0 < completed_count != total:
                    display.console.print(f"{label}: {completed_count:,}" + (f" of {total:,}" if total else " batches"))
                    self._next_output_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            elif completed_count == total:
                if label in self._tasks:
                    display.remove_task(self._tasks.pop(label))
            else:
                if label not in self._tasks:
                    self._tasks[label] = display.add_task(label, total=total)
                display.update(self._tasks[label], completed=completed_count)

    def _start_display(self) -> Any:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True, highlight=False)
        columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn())
        self._display = progress.Progress(
            *columns, progress.TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False,
            disable=not console.is_terminal,
        )  # fmt: skip
        self._display.start()
        return self._display

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._display is not None and self._display.console.is_terminal:
                self._display.stop()


@contextmanager
def open_progress_display() -> Iterator[ProgressCallback]:
    display = _ProgressDisplay()
    try:
        yield display
    finally:
        display.close()
