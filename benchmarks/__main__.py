"""Run the benchmarks against the installed peer libraries and print Markdown tables."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from benchmarks import accuracy, problems
from benchmarks.commands import CHECKS
from benchmarks.rows import ROWS

HERE = Path(__file__).parent


@cache
def run_contender(directory, contender):
    """Run `contender` in a subprocess and return its result, or None if it is not installed."""
    adapter, *arguments = contender.split()
    if adapter.startswith("R."):
        command = [os.environ.get("RSCRIPT", "Rscript"), HERE / "worker.R", directory, adapter[2:], *arguments]
    else:
        python = os.environ.get(f"{adapter.partition('.')[2].upper()}_PYTHON", sys.executable)
        command = [python, "-m", "benchmarks.worker", directory, adapter, *arguments]
    if not shutil.which(command[0]):
        return None
    process = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent)
    if "ModuleNotFoundError" in process.stderr or "there is no package called" in process.stderr:
        return None
    if process.returncode:
        sys.exit(f"{contender} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def _format_verdict(ratio, target_ratio, name=""):
    return f"{float(f'{ratio:.3g}'):,g}×{name} ({target_ratio:.3g}×{'' if ratio >= target_ratio else ', NOT MET'})"


def print_row(row, directory, with_peers):
    """Print one line per contender. Return a line comparing Collinea with the fastest peer, or None if no peer ran."""
    if not directory.exists():
        problems.make_problem(row.shape, row.family).save(directory)
    problem, collinea_result = problems.Problem.load(directory), run_contender(directory, row.collinea_adapter)
    results = {"Collinea": collinea_result} | {
        label: run_contender(directory, peer) for label, peer in row.peers.items() if with_peers
    }
    cells = dict.fromkeys(results, ("not installed", "", ""))
    for label, result in results.items():
        if result:
            reference = result if "rmse" in collinea_result["answer"] else collinea_result
            accuracy_text = accuracy.describe_accuracy(problem, row, result["answer"], reference["answer"])
            cells[label] = f"{result['seconds']:.3g}", f"{(result['memory'] or float('nan')) / 1e6:,.0f}", accuracy_text
        print(f"| {row.name * (result is collinea_result)} | {label} | {' | '.join(cells[label])} |", flush=True)
    ratios = {
        label: results[label]["seconds"] / collinea_result["seconds"] for label in row.peers if results.get(label)
    }
    if not (fastest := min((label for label in ratios if label[0] != "("), key=ratios.get, default=None)):
        return None
    others = (
        _format_verdict(ratios[label], target_ratio, f" {label}")
        for label, target_ratio in row.over.items()
        if label in ratios
    )
    verdict = "; ".join([_format_verdict(ratios[fastest], row.target_ratio), *others])
    seconds, memory, accuracy_text = cells["Collinea"]
    return f"| {row.name} | {verdict} | {seconds} | {memory} | {accuracy_text} | {fastest} | {cells[fastest][2]} |"


def main():
    names = [*(row.name for row in ROWS), *CHECKS]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog=f"Rows: {', '.join(names)}."
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns, such as 'lasso-*'; all by default")
    parser.add_argument("--no-peers", action="store_true", help="time only Collinea")
    arguments = parser.parse_args()
    chosen = {name for name in names if any(fnmatch(name, pattern) for pattern in arguments.rows)}
    if not chosen:
        parser.error("no row has that name")
    if rows := [row for row in ROWS if row.name in chosen]:
        print("| Row | Contender | Seconds | Extra MB | Accuracy |\n|---|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as directory:
        lines = [print_row(row, Path(directory) / f"{row.shape}-{row.family}", not arguments.no_peers) for row in rows]
    if any(lines):
        print("\n| Row | Ratio (target) | Seconds | Extra MB | Accuracy | Fastest peer | Its accuracy |")
        print("|---|--:|--:|--:|---|---|---|", *filter(None, lines), sep="\n", flush=True)
    if checks := [check for name, check in CHECKS.items() if name in chosen]:
        print("\n| Check | Measured | Limit |\n|---|---|---|")
    for name, measured, limit, met in (line for check in checks for line in check()):
        print(f"| {name} | {measured} | {limit}{'' if met else ', NOT MET'} |", flush=True)


main()
