"""Command implementations. Each returns a callback that prints its result after the progress bar has closed."""

import inspect
import json as json_module
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from collinea.api import verbs
from collinea.cli.flag_formatting import convert_advice_for_cli, join_shell_words, replace_options_with_flags
from collinea.cli.notices import print_notice
from collinea.cli.parsing import parse_assignments, parse_names, parse_options, parse_remedy
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.measures import HIGH_VIF
from collinea.errors import InputError
from collinea.model.model import Model
from collinea.model.table import table as regression_table
from collinea.report.ledger_text import summarize_ledger
from collinea.result import Result
from collinea.storage import require_writable
from collinea.text import format_list

OutputCallback = Callable[[], int]
"""Prints a command's output, and returns the exit status."""


def connect_dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install Collinea with its extra [dask].") from None
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None


def _require_writable(output: str | None, file_format: str, *inputs: str | None) -> None:
    """Validate the output path before the computation, so that a mistyped name wastes no work."""
    if output is not None:
        require_writable(output, file_format, tuple(Path(name) for name in inputs if name))


def _write_html(result: Result, path: str | None) -> list[str]:
    if path is not None:
        result.save_html(path)
    return [f"Wrote {path}."] if path else []


def _make_result_printer(
    result: Any, json: bool, full: bool, final_notices: list[str], exit_status: int = 0
) -> OutputCallback:
    if json:
        text = json_module.dumps(result.to_dict(), indent=1, allow_nan=False)
    else:
        from collinea.report.display import build_result_blocks
        from collinea.report.terminal import MAX_WIDTH, render_text, supports_colour

        # On a terminal, the notices below show the ledger. Redirected output includes it in the text.
        is_terminal = sys.stdout.isatty()
        width = shutil.get_terminal_size().columns if is_terminal else MAX_WIDTH
        text = render_text(
            build_result_blocks(result, with_ledger=not is_terminal),
            width,
            supports_colour(),
            full,
            replace_options_with_flags,
        )

    def print_result() -> int:
        # Urgent entries precede the result's text. Repeat them on standard error for JSON or redirected output.
        ledger = getattr(result, "ledger", ())
        urgent_entries = [entry for entry in ledger if entry.urgency == "first" and (json or not sys.stdout.isatty())]
        other_entries = [entry for entry in ledger if entry.urgency != "first"] if full else summarize_ledger(ledger)
        for line in (*urgent_entries, *other_entries):
            print_notice(replace_options_with_flags(str(line)))
        print(text, flush=True)
        for notice in final_notices:
            print_notice(notice)
        return exit_status

    return print_result


def analyze(file: str, html: str | None, json: bool, full: bool, **flags: Any) -> OutputCallback:
    _require_writable(html, "HTML", file, flags.get("test"))
    arguments = (
        Path(argument).name if argument in (file, html, flags.get("test")) else argument for argument in sys.argv[1:]
    )
    analysis = verbs.analyze(file, **parse_options(flags))
    analysis = replace(analysis, command=join_shell_words(["collinea", *arguments]))
    # The HTML page may be shared, so it has the file's name without its directory.
    html_analysis, analysis = (
        replace(analysis, advice=convert_advice_for_cli(analysis.advice, name, flags))
        for name in (Path(file).name, file)
    )
    return _make_result_printer(analysis, json, full, _write_html(html_analysis, html))


def diagnose(file: str, fail_on: str | None, html: str | None, json: bool, full: bool, **flags: Any) -> OutputCallback:
    _require_writable(html, "HTML", file)
    diagnosis = verbs.diagnose(file, **parse_options(flags))
    failing_columns = _find_failing_columns(diagnosis, fail_on) if fail_on else ()
    notices = [f"--fail-on {fail_on} is tripped by {format_list(failing_columns)}."] if failing_columns else []
    return _make_result_printer(
        diagnosis, json, full, _write_html(diagnosis, html) + notices, 1 if failing_columns else 0
    )


def importance(file: str, html: str | None, json: bool, full: bool, **flags: Any) -> OutputCallback:
    _require_writable(html, "HTML", file)
    shares = verbs.importance(file, **parse_options(flags))
    return _make_result_printer(shares, json, full, _write_html(shares, html))


def _find_failing_columns(diagnosis: Diagnosis, fail_on: str) -> tuple[str, ...]:
    if fail_on == "exact":
        return diagnosis.get_columns_with_verdict("not estimable")
    if diagnosis.target:
        return diagnosis.get_columns_with_verdict("not estimable", "separated", "unreliable", "entangled")
    return tuple(name for name, vif in zip(diagnosis.columns, diagnosis.inflation.between_variables) if vif >= HIGH_VIF)


def fit(file: str, method: str, save: str | None, json: bool, full: bool, **flags: Any) -> OutputCallback:
    _require_writable(save, "JSON", file, flags.get("test"))
    verb_flags = inspect.signature(verbs.fit).parameters.keys() ^ {"errors", "std_errors"}
    remedy = parse_remedy(method, {flag: flags.pop(flag) for flag in list(flags) if flag not in verb_flags})
    if flags.get("rule", "min") != "min" and not remedy.parameter.is_tuned:
        raise InputError("--rule does not apply, since nothing is tuned.")
    model = verbs.fit(file, remedy=remedy, **parse_options(flags))
    if save is not None:
        model.save(save)
    return _make_result_printer(model, json, full, [f"Saved {save}."] if save else [])


def predict(
    model: str, file: str, output: str | None, copy: list[str] | None, reasons: bool, interval: float | None,
    original_scale: bool, **read_flags: Any,
) -> OutputCallback:  # fmt: skip
    from collinea.cli.predictions import PredictionOptions, write_predictions

    prediction_options = PredictionOptions(parse_names(copy), reasons, interval, original_scale)
    return _make_notice_printer(
        write_predictions(_load_model(model), Path(model), file, output, prediction_options, parse_options(read_flags))
    )


def _load_model(path: str) -> Model:
    if not isinstance(model := verbs.load(path), Model):
        raise InputError(f"{path} is a summary, not a model. Make a model with fit --save.")
    return model


def table(models: list[str], output: str | None, json: bool, **flags: Any) -> OutputCallback:
    stems = [Path(path).stem for path in models]
    models_by_name = dict(zip(stems if len(set(stems)) == len(stems) else models, map(_load_model, models)))
    labels = parse_assignments("--label", flags["label"], "educ=Years of schooling") if flags["label"] else None
    result = regression_table(
        models_by_name, labels=labels, intervals=flags["intervals"], ratios=flags["ratios"], digits=flags["digits"]
    )
    if output is None:
        return _make_result_printer(result, json, True, [])
    replace(result, sources=tuple(map(Path, models))).save(output)
    return _make_result_printer(result, json, True, [f"Wrote {output}."])


def explore(html: str, seed: int = 0) -> OutputCallback:
    from collinea.report.scenes import save_scenes

    save_scenes(html, seed)
    return _make_notice_printer([f"Wrote {html}. Open it in a browser."])


def _make_notice_printer(lines: list[str]) -> OutputCallback:
    def print_notices() -> int:
        for line in lines:
            print_notice(line)
        return 0

    return print_notices
