"""Printed calls, commands and formulas run as they are printed, at any width."""

import io
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from support import assert_close, run_cli, run_cli_json

import collinea as cl
from collinea.advice.call import FitCall
from collinea.cli.flag_formatting import replace_options_with_flags
from collinea.formulas.syntax import quote_name
from collinea.report import terminal
from collinea.report.blocks import Bullets, Paragraph
from collinea.report.display import build_result_blocks

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
WIDTHS = [20, 41, 80, 100]
LONG_NAME = "household_income_before_tax_in_the_previous_calendar_year"
TOTAL_NAMES = ["total", 'it\'s  the "sum", then=σ²', "a`b $HOME \\", "two\nlines"]


def make_table(total_name):
    """Return a table with an exact total, and a formula of over 100 characters that names it."""
    first, second, third, noise = np.random.default_rng(0).integers(0, 50, (4, 60))
    predictors = {LONG_NAME: first, "partner's income": second, f"{LONG_NAME}_2": third, total_name: first + second}
    return pl.DataFrame(predictors | {"y": first + noise}), "y ~ " + " + ".join(map(quote_name, predictors))


def extract_code(output, prefix):
    return re.search(rf"^{re.escape(prefix)}.*(\n    .*)*", output, re.MULTILINE)[0]


def parse_with_bash(command):
    """Return the arguments that bash passes to `collinea` when `command` is pasted."""
    script = f"collinea() {{ printf '%s\\0' \"$@\"; }}\n{command}"
    return os.fsdecode(subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout).split("\0")[:-1]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("total_name", TOTAL_NAMES)
def test_render_python_next_step_runs_at_any_width(monkeypatch, total_name, encoding):
    data, formula = make_table(total_name)
    analysis = cl.analyze(data, formula, remedies=["ols"], resamples=5, repeats=1)
    expected = cl.fit(data, formula, cl.Drop(total_name))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    for output in (str(analysis), *(terminal.render_text(build_result_blocks(analysis), width) for width in WIDTHS)):
        namespace = {"cl": cl, "data": data}
        exec(code := extract_code(output, "cl.fit("), namespace)
        assert_close(eval(code, namespace).coef, expected.coef)


@needs_bash
@pytest.mark.parametrize("total_name", TOTAL_NAMES)
def test_render_shell_next_step_runs_at_any_width(monkeypatch, tmp_path, total_name):
    data, formula = make_table(total_name)
    data.write_parquet(path := tmp_path / "Ann's table.parquet")
    expected = cl.fit(data, formula, cl.Drop(total_name)).to_dict()["coef"]
    for width in WIDTHS:
        monkeypatch.setattr(terminal, "MAX_WIDTH", width)
        output = run_cli("analyze", path, "-t", formula, "--remedies", "ols", "--resamples", 5, "--repeats", 1).stdout
        assert run_cli_json(*parse_with_bash(extract_code(output, "  collinea fit")))["coef"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "remedy",
    [
        cl.Ridge(np.float64(0.1) + 0.2, lower={"a": -np.inf, "b": 1 / 3}),
        cl.Drop("then=a", "b'c", then=cl.Lasso([1e-17, 0.1 + 0.2])),
        cl.Combine({"size": "a + b"}, then=cl.Prior({"size": (1 / 3, 2 / 3)})),
    ],
)
def test_fitting_call_round_trips_remedy_and_options(tmp_path, remedy):
    names = tuple(f"column {index}" for index in range(150))
    options = {"exclude": names, "seed": np.int64(3), "test": tmp_path / "test.csv"}
    call = FitCall.from_arguments(np.str_("y"), options).format_code(remedy, {})
    arguments, keywords = eval(call.replace("cl.fit", "capture"), {"cl": cl, "data": 0, "capture": capture_arguments})
    assert arguments == (0, "y", remedy)
    assert keywords == {"exclude": list(names), "seed": 3, "test": str(tmp_path / "test.csv")}


def capture_arguments(*arguments, **keywords):
    return arguments, keywords


def test_render_formula_in_differences_runs_at_any_width():
    walks = np.random.default_rng(1).standard_normal((3, 200)).cumsum(axis=1)
    data = dict(zip([LONG_NAME, "the `real` rate", "net sales"], walks), t=np.arange(200))
    diagnosis = cl.diagnose(data, "net sales", time="t")
    for width in WIDTHS:
        formula = re.search(r"diff\(.*", terminal.render_text(build_result_blocks(diagnosis), width))[0]
        assert cl.fit(data, formula, time="t").columns == (f"diff({LONG_NAME})", "diff(the `real` rate)")


@pytest.mark.parametrize(
    "code",
    ["na_values={'home region': [-999, 'n. d.']}", "--na-values 'home region='", "'log(net sales) ~ .'", "--missing x"],
)
def test_render_inline_code_stays_on_one_line(code):
    text = f"If that isn't a label, give {code} and fit again."
    for width in range(10, 60):
        assert terminal.render_text([Paragraph(text), Bullets([text])], width).count(code) == 2


@needs_bash
@pytest.mark.parametrize("name", ["No. of rooms", "it's", "-x", "a\\b"])
def test_as_flags_string_value_is_shell_quoted(name):
    arguments = parse_with_bash("collinea " + replace_options_with_flags(f"exclude={name!r}"))
    assert arguments in (["--exclude", name], [f"--exclude={name}"])
