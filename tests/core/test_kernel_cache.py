"""A cached kernel is reused exactly when nothing that was compiled into it has changed."""

import ast
import os
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support import run_interpreter

import collinea
from collinea.core.kernel_cache import find_imported_files

PACKAGE_DIRECTORY = Path(collinea.__file__).parent
PROBE_KERNEL = """
from collinea.core.compiled import kernel
from collinea.core.probe_helper import apply_factor

@kernel
def run_probe(value):
    return apply_factor(value)
"""
PROBE_HELPER = """
from collinea.core.compiled import inline_helper
from collinea.probe_constant import FACTOR

@inline_helper
def apply_factor(value):
    return value {operator} FACTOR
"""
RUN_PROBE = "from collinea.core.probe import run_probe; print(run_probe(10), sum(run_probe.stats.cache_hits.values()))"


def build_wheel(directory, version, operator, factor):
    """Package Collinea with a kernel whose helper and constant are in two other modules."""
    metadata_directory = f"collinea-{version}.dist-info"
    files = {
        path.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes()
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    } | {
        "collinea/core/probe.py": PROBE_KERNEL,
        "collinea/core/probe_helper.py": PROBE_HELPER.format(operator=operator),
        "collinea/probe_constant.py": f"FACTOR = {factor}",
        f"{metadata_directory}/METADATA": f"Metadata-Version: 2.1\nName: collinea\nVersion: {version}\n",
        f"{metadata_directory}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{metadata_directory}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{metadata_directory}/RECORD"])
    with zipfile.ZipFile(path := directory / f"collinea-{version}-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path


@pytest.mark.slow
def test_pip_upgrade_changed_helper_or_constant_recompiles_and_removes_stale_files(tmp_path):
    builder = venv.EnvBuilder(symlinks=os.name != "nt")
    builder.create(environment_directory := tmp_path / "venv")
    context = builder.ensure_directories(environment_directory)
    site_packages = Path(context.lib_path)
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "NUMBA_CACHE_DIR")}

    def run_python(*arguments):
        command = [context.env_exe, *arguments]
        return subprocess.run(
            command, env=variables, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def install_version(version, operator, factor):
        wheel = build_wheel(tmp_path, version, operator, factor)
        run_python("-m", "pip", "install", "--upgrade", "--no-deps", "--no-index", "--no-compile", wheel)

    install_version("1", "*", 2)
    assert run_python("-c", RUN_PROBE) == "20 0\n"
    cache_directory = site_packages / "collinea" / "core" / "__pycache__"
    file_count = len(list(cache_directory.glob("*.nb[ic]")))
    (cache_directory / "removed_module.kernel-1.py314.1.nbc").touch()
    install_version("2", "+", 2)
    assert run_python("-c", RUN_PROBE) == "12 0\n"
    install_version("3", "+", 30)
    assert run_python("-c", RUN_PROBE) == "40 0\n"
    assert run_python("-c", RUN_PROBE) == "40 1\n"
    assert len(list(cache_directory.glob("*.nb[ic]"))) == file_count > 0


@pytest.mark.slow
def test_kernel_cache_other_host_cpu_with_same_target_recompiles(tmp_path):
    (tmp_path / "probe.py").write_text(
        "from collinea.core.compiled import kernel\n"
        "from collinea.core.thin_product import THIN_MATRIX_WIDTH\n"
        "@kernel\n"
        "def get_width(): return THIN_MATRIX_WIDTH\n"
    )
    script = (
        "import sys; from llvmlite import binding\n"
        "binding.get_host_cpu_features = lambda: binding.FeatureMap(avx512f=sys.argv[1] == 'avx512')\n"
        f"sys.path.append({str(tmp_path)!r}); from probe import get_width\n"
        "print(get_width(), sum(get_width.stats.cache_hits.values()))"
    )
    variables = os.environ | {"NUMBA_CPU_NAME": "generic"}
    outputs = [run_interpreter("-c", script, cpu, env=variables).stdout for cpu in ("avx512", "avx2", "avx512")]
    assert outputs == ["16 0\n", "12 0\n", "16 1\n"]


def iterate_module_level_imports(node):
    """Yield the imports that bind globals at run time, including those inside `if` and `try`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield "." * child.level + (child.module or "")
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif not isinstance(child, ast.FunctionDef) and not (
            isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        ):
            yield from iterate_module_level_imports(child)


def test_find_imported_files_every_module_agrees_with_the_parser():
    files = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    for path in files.values():
        modules = set(iterate_module_level_imports(ast.parse(path.read_bytes())))
        assert not any(module.startswith(".") for module in modules), path
        assert find_imported_files(path) == {files[module] for module in modules & files.keys()}, path


@pytest.mark.slow
@pytest.mark.parametrize("is_writable", [True, False])
def test_announce_compilation_says_only_once_only_with_a_writable_cache(tmp_path, is_writable):
    (tmp_path / "table.csv").write_text("x,y\n1,2\n2,5\n4,8\n5,9\n")
    (tmp_path / "file").touch()  # no directory can be created below a file, even by root
    variables = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / ("cache" if is_writable else "file/cache")),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    command = [sys.executable, "-m", "collinea", "fit", tmp_path / "table.csv", "-t", "y"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        message = process.stderr.readline()
        process.kill()  # the notice precedes the compilation
    assert message.startswith("Compiling")
    assert ("only once" in message) == is_writable
    assert ("NUMBA_CACHE_DIR" in message) != is_writable
