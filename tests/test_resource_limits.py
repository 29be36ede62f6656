"""BLAS thread counts and cgroup memory limits."""

import math
import threading
from types import SimpleNamespace

import pytest
import threadpoolctl

import collinea as cl
from collinea import cgroups, parallel
from collinea.blas_threads import BlasThreadLimiter
from collinea.limits import can_fit_in_memory, require_memory

DEFAULT_THREAD_COUNT = 8
MEGABYTE = 10**6


class FakeBlas(threadpoolctl.LibController):
    """Stores its thread count in `state`, which is either thread-local or shared."""

    user_api = internal_api = "blas"

    def __new__(cls, state):
        instance = super().__new__(cls)
        instance.state = state
        return instance

    def __init__(self, state):
        """Load no shared library."""

    def get_num_threads(self):
        return getattr(self.state, "thread_count", DEFAULT_THREAD_COUNT)

    def set_num_threads(self, num_threads):
        self.state.thread_count = num_threads

    def get_version(self):
        return None


@pytest.fixture(params=[threading.local, SimpleNamespace], ids=["per thread", "per process"])
def blas(request, monkeypatch):
    library = FakeBlas(request.param())
    selection = SimpleNamespace(lib_controllers=[library])
    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "select", lambda *_, **__: selection)
    monkeypatch.setattr(parallel, "_blas_limiter", BlasThreadLimiter())
    return library


def test_parallel_map_any_limit_scope_runs_workers_on_one_blas_thread(blas):
    with parallel.open_run_context(threads=2):
        assert list(parallel.map_in_parallel(lambda _: blas.num_threads, range(4))) == [1] * 4
        with parallel.open_shared_pool():
            assert list(parallel.map_in_parallel(lambda _: blas.num_threads, range(4))) == [1] * 4
    assert blas.num_threads == DEFAULT_THREAD_COUNT


def test_running_overlapping_threads_limits_and_restores_thread_counts(blas):
    second_entered, first_exited, thread_counts = threading.Event(), threading.Event(), []

    def run_second_call():
        with parallel.open_run_context():
            second_entered.set()
            first_exited.wait()
            thread_counts.append(blas.num_threads)
        thread_counts.append(blas.num_threads)

    with parallel.open_run_context():
        (second := threading.Thread(target=run_second_call)).start()
        second_entered.wait()
    first_exited.set()
    second.join()
    assert thread_counts == [1, DEFAULT_THREAD_COUNT]
    assert blas.num_threads == DEFAULT_THREAD_COUNT


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_POINT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64_000 * MEGABYTE))

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


CGROUPS_WITH_500_MB_AVAILABLE = {
    "v2 container": {
        "membership": "0::/",
        "memory.max": 1000 * MEGABYTE,
        "memory.current": 900 * MEGABYTE,
        "memory.stat": f"anon {500 * MEGABYTE}\nactive_file {100 * MEGABYTE}\ninactive_file {300 * MEGABYTE}",
    },
    "v2 limit on an ancestor": {
        "membership": "0::/job/step",
        "job/memory.max": 600 * MEGABYTE,
        "job/memory.current": 100 * MEGABYTE,
        "job/step/memory.max": "max",
    },
    "v1 container with the host's path": {
        "membership": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/",
        "memory/memory.limit_in_bytes": 1000 * MEGABYTE,
        "memory/memory.usage_in_bytes": 900 * MEGABYTE,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {400 * MEGABYTE}",
        "memory/other/memory.limit_in_bytes": 1,
    },
    "v1 batch job": {
        "membership": "4:memory:/job",
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/job/memory.limit_in_bytes": 500 * MEGABYTE,
    },
}


@pytest.mark.parametrize("layout", CGROUPS_WITH_500_MB_AVAILABLE)
def test_require_memory_above_cgroup_limit_raises(write_cgroups, layout):
    write_cgroups(CGROUPS_WITH_500_MB_AVAILABLE[layout])
    assert can_fit_in_memory(500 * MEGABYTE)
    with pytest.raises(cl.InputError, match="more than is free"):
        require_memory(501 * MEGABYTE, "The table", "")


@pytest.mark.parametrize("files", [{}, {"membership": "0::/", "memory.max": "max"}])
def test_fits_in_memory_without_cgroup_limit_uses_host_memory(write_cgroups, files):
    write_cgroups(files)
    assert cgroups.read_available_memory() == math.inf
    assert can_fit_in_memory(64_000 * MEGABYTE)
    assert not can_fit_in_memory(64_001 * MEGABYTE)
