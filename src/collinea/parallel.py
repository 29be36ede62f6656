"""The thread pool, and progress reporting.

Work is partitioned by the shape of the data and collected in order, and BLAS runs on one thread throughout, so results
are bit-identical for any thread count.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, cast

from collinea.blas_threads import BlasThreadLimiter

ProgressCallback = Callable[[str, int, int | None], None]
"""Called with a label, the number of completed steps, and the total if it is known."""


@dataclass(frozen=True)
class _RunContext:
    thread_count: int
    progress: ProgressCallback | None = None
    cancel_event: threading.Event = field(default_factory=threading.Event)
    pool: Executor | None = None
    requested_thread_count: int | None = None
    """The `threads` argument of the public call, if any."""


_run_context: ContextVar[_RunContext | None] = ContextVar("run", default=None)
_blas_limiter = BlasThreadLimiter()


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def open_run_context(threads: int | None = None, progress: ProgressCallback | None = None) -> Iterator[None]:
    """Set the thread count and progress callback for one public call. A nested call inherits those it omits."""
    outer = _run_context.get() or _RunContext(count_available_cores())
    token = _run_context.set(
        _RunContext(
            threads or outer.thread_count,
            progress or outer.progress,
            outer.cancel_event,
            None,
            threads or outer.requested_thread_count,
        )
    )
    try:
        with _blas_limiter.limit_threads():
            yield
    finally:
        _run_context.reset(token)


@contextmanager
def open_shared_pool() -> Iterator[None]:
    """Share one pool among many short maps. A new thread takes 1-2 ms to be scheduled on its own core."""
    context = _run_context.get() or _RunContext(1)
    with _open_pool(context.thread_count) as pool:
        token = _run_context.set(replace(context, pool=pool))
        try:
            yield
        finally:
            _run_context.reset(token)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Resumable:
    """A value that computes lazily after its verb has returned, with the thread count that the verb was given."""

    threads: int | None = field(default_factory=lambda: (_run_context.get() or _RunContext(1)).requested_thread_count)


def restore_run_context[Method: Callable[..., Any]](method: Method) -> Method:
    """Wrap a method of a `Resumable` in a run context with its `threads`, unless a context is already active."""

    @wraps(method)
    def call_in_run_context(self: Resumable, *arguments: Any, **options: Any) -> Any:
        with open_run_context(None if _run_context.get() else self.threads):
            return method(self, *arguments, **options)

    return cast(Method, call_in_run_context)


def resumable_cached_property[Outcome](compute: Callable[[Any], Outcome]) -> cached_property[Outcome]:
    """Make a cached property of a `Resumable` that is computed in its run context."""
    return cached_property(restore_run_context(compute))


def split_into_chunks(total: int, size: int) -> list[slice]:
    """Split `range(total)` into consecutive slices of nearly equal length, none longer than `size`."""
    chunk_count = max(1, -(-total // max(1, size)))
    return [slice(total * i // chunk_count, total * (i + 1) // chunk_count) for i in range(chunk_count)]


def track_progress[Item](items: Iterable[Item], label: str | None, total: int | None) -> Iterator[Item]:
    """Yield `items`, reporting each to the active progress callback if `label` is given."""
    context = _run_context.get()
    if not (label and context and context.progress):
        yield from items
        return
    completed_count = 0
    context.progress(label, completed_count, total)
    for item in items:
        yield item
        completed_count += 1
        context.progress(label, completed_count, total)
    context.progress(label, completed_count, completed_count)


def map_in_order[Item, Outcome](
    executor: Executor, task: Callable[[Item], Outcome], items: Iterable[Item], max_pending: int
) -> Iterator[Outcome]:
    """Map `task` over `items` in order, with at most `max_pending` futures outstanding to bound memory."""
    pending: deque[Future[Outcome]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(task, item))
            if len(pending) >= max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_in_parallel[Item, Outcome](
    task: Callable[[Item], Outcome], items: Iterable[Item], label: str | None = None, max_threads: int | None = None
) -> Iterator[Outcome]:
    """Map `task` over `items` on the thread pool, yielding results in order and reporting progress under `label`.

    A single item runs on the calling thread and may use the pool itself. Maps nested inside a worker run serially.
    """
    context = _run_context.get() or _RunContext(1)
    total = len(items) if isinstance(items, Sequence) else None
    thread_count = min(
        context.thread_count, max_threads or context.thread_count, context.thread_count if total is None else total
    )
    results = (
        _map_on_pool(task, items, context, thread_count, bool(max_threads))
        if thread_count > 1
        else _map_serially(task, items, context)
    )
    return track_progress(results, label, total)


def _map_serially[Item, Outcome](
    task: Callable[[Item], Outcome], items: Iterable[Item], context: _RunContext
) -> Iterator[Outcome]:
    for item in items:
        if context.cancel_event.is_set():
            raise CancelledError
        yield task(item)


def _map_on_pool[Item, Outcome](
    task: Callable[[Item], Outcome], items: Iterable[Item], context: _RunContext, thread_count: int, is_limited: bool
) -> Iterator[Outcome]:
    with nullcontext(context.pool) if context.pool and not is_limited else _open_pool(thread_count) as pool:
        yield from map_in_order(pool, task, items, 2 * thread_count)


def _initialize_worker(context: _RunContext) -> None:
    _run_context.set(context)
    _blas_limiter.limit_worker_thread()


@contextmanager
def _open_pool(thread_count: int) -> Iterator[Executor]:
    worker_context = _RunContext(1)
    pool = ThreadPoolExecutor(thread_count, initializer=_initialize_worker, initargs=(worker_context,))
    try:
        yield pool
    finally:
        # After Ctrl-C or an error the caller does not wait, and workers stop at their next step.
        worker_context.cancel_event.set()
        pool.shutdown(wait=False, cancel_futures=True)
