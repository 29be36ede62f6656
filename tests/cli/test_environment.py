"""Behaviour with corrupt caches, full disks, legacy encodings and concurrent calls."""

import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
import threadpoolctl
from support import DIABETES, run_interpreter

import collinea as cl
from collinea.cli import app
from collinea.parallel import open_run_context

FIT = "import collinea as cl; print(cl.fit([[1], [2], [4]], [2, 4, 8], cl.Ridge(0)).coef)"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_kernel_cache_empty_file_is_recompiled(tmp_path, suffix):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    run_interpreter("-c", FIT, env=environment)
    emptied = list(tmp_path.rglob(f"*.{suffix}"))
    for file in emptied:
        file.write_bytes(b"")
    assert run_interpreter("-c", FIT, env=environment).stdout == "[2.]\n"
    assert emptied and all(file.stat().st_size for file in emptied)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("flags", [[], ["--save", "/dev/full"]])
def test_cli_full_disk_exits_with_2(flags):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "collinea", "fit", DIABETES, "-t", "target", *flags]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 2
    assert done.stderr.strip().endswith("No space left on device.")


def test_print_cp1252_replaces_unencodable_characters():
    code = "import collinea as cl; d = cl.diagnose(cl.datasets.diabetes(), 'target'); "
    code += "print(d, d.dependencies[0], d.dependencies, d.groups[0].combinations[0])"
    output = run_interpreter("-c", code, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252").stdout
    assert "s1 ~ 0.961·s2 + 1.00·s3 + 26.3·s5 - 93.6 (R² 0.981)" in output
    assert "\\u" not in output


def test_main_disables_windows_argument_expansion(monkeypatch):
    given = {}
    monkeypatch.setattr(app, "app", lambda **options: given.update(options))
    monkeypatch.setattr(sys.stdout, "reconfigure", lambda **_: None, raising=False)
    monkeypatch.setattr(sys.stderr, "reconfigure", lambda **_: None, raising=False)
    app.main()
    assert given == {"windows_expand_args": False}


def test_run_context_overlapping_calls_restore_blas_threads():
    def get_blas_thread_counts():
        return [library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]

    def run_overlapping_call():
        with open_run_context():
            entered.set()
            first_has_left.wait()

    cl.fit([[1], [2], [4]], [2, 4, 8])
    before, entered, first_has_left = get_blas_thread_counts(), threading.Event(), threading.Event()
    with open_run_context():
        (second := threading.Thread(target=run_overlapping_call)).start()
        entered.wait()
    assert set(get_blas_thread_counts()) == {1}
    first_has_left.set()
    second.join()
    assert get_blas_thread_counts() == before


@pytest.mark.slow
def test_analyze_gaussian_imports_no_glm_kernels():
    script = "import sys, collinea as cl; str(cl.analyze(cl.datasets.diabetes(), 'target')); print(*sys.modules)"
    loaded = run_interpreter("-c", script).stdout.split()
    assert "collinea.solvers.active_set" in loaded
    for name in ("solvers.newton", "solvers.glm_losses", "problem.likelihood.derivatives"):
        assert find_spec(f"collinea.{name}") is not None
        assert f"collinea.{name}" not in loaded
