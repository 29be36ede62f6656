"""Time one contender in a separate process, to isolate its peak memory, and print the result as JSON."""

import contextlib
import importlib
import json
import re
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks.problems import Problem


def read_memory_bytes(field):
    """Return `field` of /proc/self/status in bytes, or NaN if that file does not exist."""
    status = Path("/proc/self/status")
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status.read_text())[1]) if status.exists() else float("nan")


def time_call(work):
    start = time.perf_counter()
    answer = work()
    return time.perf_counter() - start, answer


def measure_workload(work):
    """Measure the median time of about two seconds of warm runs. A run over five seconds is not repeated."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    before = read_memory_bytes("VmRSS")
    seconds, answer = time_call(work)
    peak = read_memory_bytes("VmHWM") - before
    if seconds < 5:
        seconds, _ = time_call(work)
        seconds = statistics.median(time_call(work)[0] for _ in range(int(np.clip(2 / seconds, 3, 2000))))
    return {"seconds": seconds, "memory": peak, "answer": {key: np.ravel(v).tolist() for key, v in answer.items()}}


def main(directory, adapter, *arguments):
    warnings.simplefilter("ignore")
    module, name = adapter.split(".")
    function = getattr(importlib.import_module(f"benchmarks.peers.{module}"), name)
    problem = Problem.load(Path(directory))
    if module == "ours":  # loads or compiles the kernels, which the start-up rows time
        import collinea as cl
        import collinea.sklearn

        cl.analyze(problem.x[:30, :5], problem.y[:30], resamples=5, repeats=1)
        cl.fit(problem.x[:30, :1000], problem.y[:30], cl.ElasticNet(unit=0.01))
        if (problem.y == problem.y.round()).all():
            cl.fit(problem.x[:20_000, :20].copy(), problem.y[:20_000], "lasso", family="poisson")
        for errors in ("cluster", "robust") * len(problem.factors):
            cl.fit(
                problem.x[:90, :2].copy(), problem.y[:90], absorb=list(problem.factors[:, :90]), errors=errors
            ).to_dict()
    print(json.dumps(measure_workload(lambda: function(problem, *arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
