import io
import os
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from support import DIABETES, assert_close, make_correlated_data, run_cli, run_cli_json, run_interpreter

import collinea as cl


@pytest.fixture
def file(tmp_path, houses):
    houses.write_csv(tmp_path / "houses.csv")
    return tmp_path / "houses.csv"


def test_analyze_command_output_starts_with_conclusion():
    output = run_interpreter("-m", "collinea", "analyze", DIABETES, "--target", "target").stdout
    assert output.startswith("s1, s2, s3 and s5 are tied")
    assert max(map(len, output.splitlines())) <= 100


def test_json_flag_writes_only_strict_json_to_stdout(file):
    answer = run_cli_json("analyze", file, "--target", "price", "--resamples", 20, "--goal", "select")
    assert list(answer) == ["diagnosis", "comparison", "advice"]
    assert answer["diagnosis"]["vif"]["area"] == "inf"
    assert answer["diagnosis"]["coef"]["area"] is None
    assert "kind and pool are factors" in run_cli("diagnose", file, "--json").stderr
    assert "kind is a factor" in run_cli("diagnose", file, "--json", "--full").stderr


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--method ridge --lam 0.1 --keep cars,kind", cl.Ridge(0.1, keep=["cars", "kind"])),
        ("--method pls --k 1,2,3", cl.PLS([1, 2, 3])),
        ("--method enet --mix 0.3 --max-terms 3", cl.ElasticNet(mix=0.3, max_terms=3)),
        ("--method drop --protect area", cl.Drop(protect=["area"])),
        ("--method lasso --drop area", cl.Drop("area", then="lasso")),
        ("--combine space=cars+garage/220", cl.Combine({"space": "cars+garage/220"})),
        ("--prior area=0,0.01 --prior ground-upper=0,1", cl.Prior({"area": (0, 0.01), "ground-upper": (0, 1)})),
        (
            "--method tls --errors garage=5,price=20 --drop area",
            cl.Drop("area", then=cl.TotalLeastSquares({"garage": 5, "price": 20})),
        ),
    ],
)
def test_fit_command_matches_library_fit(file, flags, remedy):
    answer, model = run_cli_json("fit", file, "-t", "price", *flags.split()), cl.fit(file, "price", remedy)
    assert (answer["intercept"], answer["coef"]) == (model.intercept, dict(zip(model.columns, model.coef)))


def test_fit_command_stdin_matches_file(file):
    assert run_cli_json("fit", "-", "-t", "price", input=file.read_bytes()) == run_cli_json("fit", file, "-t", "price")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit {} -t prize", "Did you mean 'price'"),
        ("fit {}.gone -t price", "no such file"),
        ("fit {} -t price --method ridge --k 2", "--k does not apply"),
        ("fit {} -t price --method ridge --lam x", "lam must be"),
        ("fit {} -t price --save {}", "never overwritten"),
        ("analyze {} -t price --html {}", "never overwritten"),
        ("predict {} {}", "not saved by Collinea"),
        ("fit {} -t price --method prior", "--prior takes"),
        ("analyze {} -t price --cv 1", "at least 2"),
        ("explore --html {}/x/y.html", "Cannot write"),
    ],
)
def test_cli_invalid_input_exits_with_2(file, arguments, message):
    before, result = file.read_bytes(), run_cli(*arguments.replace("{}", str(file)).split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert file.read_bytes() == before


def test_diagnose_command_fail_on_sets_exit_code(file):
    def get_exit_codes(data, *flags):
        return [run_cli("diagnose", data, *flags, "--fail-on", level).exit_code for level in ("exact", "entangled")]

    assert get_exit_codes(file) == [1, 1]
    assert get_exit_codes(DIABETES, "-t", "target") == get_exit_codes(DIABETES) == [0, 1]
    assert get_exit_codes(DIABETES, "-t", "target", "--exclude", "s1,s4") == [0, 0]


def test_predict_command_flags_rows_and_rejects_overwriting_inputs(file, tmp_path, houses):
    run_cli("fit", file, "-t", "price", "--method", "ridge", "--save", model := tmp_path / "model.json")
    new = houses.head(4).with_columns(
        houses["area"].head(4).scatter(1, 5),
        kind=pl.Series(["flat", "flat", "=cmd()", "house"]),
        id=pl.Series(["007", "=1+1", "@x", "-3"]),
    )
    new.write_csv(tmp_path / "new.csv")
    result = run_cli("predict", model, tmp_path / "new.csv")
    plain = pl.read_csv(io.StringIO(result.stdout))
    assert plain.columns == ["prediction", "flagged"]
    assert plain["flagged"].to_list() == [False, True, True, False]
    assert_close(plain["prediction"].drop_nulls(), cl.load(model).predict(new[[0, 1, 3]]), 1e-15)
    assert "not seen in training ('=cmd()')" in result.stderr
    assert (
        run_cli(
            "predict", model, tmp_path / "new.csv", "--copy", "id", "--reasons", "-o", tmp_path / "out.csv"
        ).exit_code
        == 0
    )
    full = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert full["id"].to_list() == ["007", "'=1+1", "'@x", "-3"]
    assert full["reason"][1] == "breaks area = ground + upper"
    assert (
        run_cli("predict", model, file, "-o", model).exit_code
        == run_cli("predict", model, file, "-o", file).exit_code
        == 2
    )


def test_predict_command_batched_matches_library(file, tmp_path, houses, monkeypatch):
    monkeypatch.setattr("collinea.streaming.sources._DEFAULT_BATCH_CELLS", 100)
    run_cli("fit", file, "-t", "price", "--save", model := tmp_path / "model.json")
    many = pl.concat([houses] * 20).with_columns(note=pl.lit("two\nlines"))
    many.write_csv(file)
    assert_close(
        pl.read_csv(io.StringIO(run_cli("predict", model, file).stdout))["prediction"],
        cl.load(model).predict(many),
        1e-14,
    )


def test_cli_escapes_control_characters_and_markup_in_names(tmp_path, houses):
    houses.rename({"area": "\x1b[2J[bold]a[/bold]", "kind": "k\x07:smile:"}).write_csv(tmp_path / "odd.csv")
    for result in (
        run_cli("diagnose", tmp_path / "odd.csv", "-t", "price"),
        run_cli("fit", tmp_path / "odd.csv", "-t", "\x1b[2J[bold]a"),
    ):
        assert not set(result.output) & set("\x1b\x07")
        assert r"\x1b[2J[bold]a[/bold]" in result.output


def test_help_flag_imports_no_heavy_modules():
    imported = run_interpreter("-X", "importtime", "-m", "collinea", "--help").stderr
    assert "typer" in imported
    assert not [name for name in ("numpy", "polars", "numba", "plotly", "sklearn") if f" {name}\n" in imported]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_cli_sigint_exits_with_130(tmp_path):
    x, y = make_correlated_data(np.random.default_rng(0), 300, 100)
    pl.DataFrame(x).with_columns(y=pl.Series(y)).write_parquet(tmp_path / "long.parquet")
    command = [
        sys.executable,
        "-m",
        "collinea",
        "analyze",
        tmp_path / "long.parquet",
        "-t",
        "y",
        "--resamples",
        "1000000",
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stderr if " of " in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert process.stderr.read().strip().endswith("Stopped.")


@pytest.mark.slow
def test_fit_without_writable_cache_succeeds():
    code = (
        "import numba.core.caching as c; c.CacheImpl._locator_classes.clear(); import collinea as cl;"
        " print(cl.fit([[1], [2], [4]], [2, 4, 8], cl.Ridge(0)).coef)"
    )
    assert run_interpreter("-c", code).stdout == "[2.]\n"
