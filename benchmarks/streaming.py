"""Tables larger than memory: `python -m benchmarks.streaming`. Writes 4 GB to a temporary directory."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.problems import simulate_block_columns
from benchmarks.worker import read_memory_bytes, time_call

COLUMNS, BATCH = 50, 200_000


def generate_batches(rows):
    coef = np.random.default_rng(0).standard_normal(COLUMNS)
    for number in range(rows // BATCH):
        rng = np.random.default_rng(number + 1)
        x = simulate_block_columns(BATCH, COLUMNS, 0.99, 5, rng)
        yield pl.DataFrame(x).with_columns(y=pl.Series(x @ coef + 5 * rng.standard_normal(BATCH)))


def read_in_batches(directory):
    for path in sorted(Path(directory).iterdir()):
        for _ in pl.scan_parquet(path).collect_batches(chunk_size=BATCH):
            pass


def time_dask_summarize(directory):
    from distributed import Client, LocalCluster

    import collinea as cl

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        work = partial(cl.summarize, directory, "y", executor=client.get_executor())
        work()
        return time_call(work)[0]


def run_job(job, argument):
    """Run `job` in this process and print its duration and the peak memory of the process."""
    import collinea as cl

    cl.analyze(cl.datasets.longley(), "TOTEMP", resamples=5, repeats=1)
    work = {
        "generating alone": lambda: sum(map(len, generate_batches(int(argument)))),
        "analyze generated batches": lambda: cl.analyze(generate_batches(int(argument)), "y"),
        "reading alone": lambda: read_in_batches(argument),
        "summarize": lambda: cl.summarize(argument, "y"),
        "analyze, one pass": lambda: cl.analyze(argument, "y", second_pass=False),
        "analyze, with the second pass": lambda: cl.analyze(argument, "y"),
        "a tuned logistic ridge": lambda: cl.fit(argument, "y", "ridge"),
    }
    seconds = time_call(work[job])[0] if job in work else time_dask_summarize(argument)
    print(json.dumps([seconds, read_memory_bytes("VmHWM")]))


def report_job(source, rows, job, argument):
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.streaming", job, str(argument)], capture_output=True, text=True, check=True
    )
    seconds, peak = json.loads(process.stdout.splitlines()[-1])
    print(
        f"| {source} | {rows / 1e6:g} | {job} | {seconds:.1f} | {rows / seconds / 1e6:.1f} | {peak / 1e9:.2f} |",
        flush=True,
    )


def main():
    print("| Source | Million rows | Job | Seconds | Million rows a second | Peak GB |\n|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        rows, source = 11_000_000, generate_batches(11_000_000)
        for number in range(11):
            pl.concat(next(source) for _ in range(5)).write_parquet(Path(directory) / f"part.{number}.parquet")
        size = f"Parquet, {sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e9:.1f} GB"
        for job in (
            "reading alone",
            "summarize",
            "analyze, one pass",
            "analyze, with the second pass",
            "summarize on two Dask workers",
        ):
            report_job(size, rows, job, directory)
        (Path(directory) / "part.10.parquet").unlink()
        for path in Path(directory).iterdir():
            pl.read_parquet(path, memory_map=False).with_columns(pl.col("y") > 3).write_parquet(path)
        report_job("The same, yes or no", 10_000_000, "a tuned logistic ridge", directory)
    for rows, job in (
        (5_000_000, "generating alone"),
        (5_000_000, "analyze generated batches"),
        (50_000_000, "analyze generated batches"),
    ):
        report_job("iterator", rows, job, rows)


if __name__ == "__main__":
    run_job(*sys.argv[1:]) if sys.argv[1:] else main()
