"""Declarations of the commands and their flags. No numerical library is imported, so that --help is fast."""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from collinea import __version__
from collinea.options import OPTION_DECLARATIONS, AllOptions, ReadingOptions

app = typer.Typer(
    help="Regression on correlated predictors: name the dependency, compare the remedies, get advice.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

RepeatedFlag = list[str] | None
_FILE_HELP = "CSV, xlsx, Parquet, Stata, SPSS or SAS; a folder or quoted glob of them; or - for standard input."
FileArgument = Annotated[str, Argument(metavar="FILE", help=_FILE_HELP)]
TargetOption = Annotated[
    str, Option("--target", "-t", help="The column to explain, or a formula such as 'y ~ a + b*c'.")
]
JsonOption = Annotated[bool, Option("--json", help="Print strict JSON, and nothing else, on standard output.")]
FullOption = Annotated[bool, Option("--full", help="Print all of the evidence, and not only a screenful.")]
HtmlOption = Annotated[str | None, Option(metavar="PATH", help="Also write a page that works offline.")]

REMEDY_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "lam": (str | None, "NUMBERS", "The penalty, or several to tune on. Left out, it is tuned."),
    "k": (str | None, "NUMBERS", "The number of components or of variables, or several to tune on."),
    "refit": (bool | None, None, "Fit the columns that the penalty selects without it."),
    "mix": (float | None, None, "The elastic net's share of lasso."),
    "unit": (float | None, None, "Divides the elastic net's ridge term; 1 is the textbook formula."),
    "lower": (RepeatedFlag, "[NAME=]NUMBER", "A bound on all coefficients, as in 0, or on one, as in 'price=-2'."),
    "upper": (RepeatedFlag, "[NAME=]NUMBER", "The same, from above."),
    "keep": (RepeatedFlag, "NAMES", "Columns that are not penalised."),
    "drop": (RepeatedFlag, "NAMES", "Columns to drop before fitting."),
    "max_vif": (float | None, None, "With --method drop and no names: drop until no VIF is above this."),
    "combine": (RepeatedFlag, "NAME=EXPRESSION", "Replace columns with an index, as in 'size=a+b'."),
    "prior": (RepeatedFlag, "NAME=MEAN,SD", "A Gaussian prior, as in 'a=1,0.5' or 'a-b=0,0.1'."),
    "errors": (RepeatedFlag, "NAME=SD", "A column's measurement error, for tls."),
}
"""The type, metavar and help text of each flag that configures a remedy."""
_SCHEDULER_FLAG = (str | None, "ADDRESS", "A Dask scheduler whose workers read the files.")
_DATA_FLAGS = ["std_errors", *(name for name in OPTION_DECLARATIONS if name in AllOptions.__annotations__)]


def _build_flag_parameter(name: str) -> inspect.Parameter:
    """Build the typer parameter for the option `name`. An omitted flag is None, so the library's default applies."""
    default: bool | None = None
    shown_default: bool | str = False
    if name == "std_errors":  # since --errors gives the sizes of measurement errors
        (flag_type, option, panel), metavar = OPTION_DECLARATIONS["errors"], None
        help_text, shown_default = option.help, option.default
    elif name in REMEDY_FLAGS or name == "executor":
        (flag_type, metavar, help_text), panel = REMEDY_FLAGS.get(name, _SCHEDULER_FLAG), "The remedy"
        name, panel = ("scheduler", OPTION_DECLARATIONS[name][2]) if name == "executor" else (name, panel)
    else:
        flag_type, option, panel = OPTION_DECLARATIONS[name]
        metavar, help_text, shown_default = option.metavar, option.help, bool(option.default) and str(option.default)
        if name == "progress":  # on by default in the CLI, which is interactive
            flag_type, default, shown_default = bool, True, True
        elif metavar:  # a flag whose metavar is a plural, or a pair, can be repeated
            flag_type = RepeatedFlag if metavar.endswith(("NAMES", "VALUES", "=LEVEL")) else str
    flag = Option(help=help_text, metavar=metavar, rich_help_panel=panel, show_default=shown_default)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[flag_type | None, flag]
    )


def _register_command(*options: str) -> Callable[[Callable[..., None]], None]:
    """Return a decorator that registers a command declaration, with an extra flag for each of `options`.

    The command runs the function of the same name in `commands`. The declaration's docstring is its help text.
    """

    def register_declaration(declaration: Callable[..., None]) -> None:
        def invoke_command(**flags: Any) -> None:
            from collinea.cli.session import run_command

            raise typer.Exit(
                run_command(
                    declaration.__name__,
                    {name: value for name, value in flags.items() if value is not None or name in declared_parameters},
                )
            )

        declared_parameters = inspect.signature(declaration).parameters
        parameters = [*declared_parameters.values(), *map(_build_flag_parameter, options)]
        invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(declaration.__name__, help=declaration.__doc__)(invoke_command)

    return register_declaration


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"collinea {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@_register_command(
    "goal", "remedies", "protect", "max_terms", "resamples", "cv", "repeats", "rule", "test", *_DATA_FLAGS
)
def analyze(
    file: FileArgument,
    target: TargetOption,
    html: HtmlOption = None,
    json: JsonOption = False,
    full: FullOption = False,
) -> None:
    """Name the dependencies, compare the remedies, and advise for a goal."""


@_register_command(*_DATA_FLAGS)
def diagnose(
    file: FileArgument,
    target: Annotated[
        str | None, Option("--target", "-t", help="With a target, each coefficient gets a verdict.")
    ] = None,
    fail_on: Annotated[
        Literal["exact", "entangled"] | None,
        Option(help="Exit with status 1 on an exact dependency, or also on an entangled column."),
    ] = None,
    html: HtmlOption = None,
    json: JsonOption = False,
    full: FullOption = False,
) -> None:
    """Say which columns are tied, by what equation, and what may be quoted."""


@_register_command(*REMEDY_FLAGS, "max_terms", "protect", "cv", "rule", "stable_factor", "test", *_DATA_FLAGS)
def fit(
    file: FileArgument,
    target: TargetOption,
    method: Annotated[
        str, Option(help="ols, ridge, pcr, pls, lasso, enet, select, firth, drop, combine, prior or tls.")
    ] = "ols",
    save: Annotated[str | None, Option(metavar="PATH", help="Save the model as JSON, for predict and table.")] = None,
    json: JsonOption = False,
    full: FullOption = False,
) -> None:
    """Fit one remedy."""


@_register_command(
    "resamples", "group_correlation", *(name for name in _DATA_FLAGS if name not in ("std_errors", "second_pass"))
)
def importance(
    file: FileArgument,
    target: TargetOption,
    html: HtmlOption = None,
    json: JsonOption = False,
    full: FullOption = False,
) -> None:
    """Share out R² among the variables, with intervals."""


@_register_command(*ReadingOptions.__annotations__, "threads", "progress")
def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="A file written by fit --save.")],
    file: FileArgument,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="PATH", help="Write here, not to standard output.")
    ] = None,
    copy: Annotated[
        RepeatedFlag, Option(metavar="NAMES", help="Input columns to repeat, such as an identifier.")
    ] = None,
    reasons: Annotated[bool, Option("--reasons", help="Add a column that says why a row is flagged.")] = False,
    interval: Annotated[
        float | None, Option(metavar="LEVEL", help="Add a prediction interval at this level, such as 0.95.")
    ] = None,
    original_scale: Annotated[
        bool, Option("--original-scale", help="For a target such as log(price), predict price itself.")
    ] = False,
) -> None:
    """Write a prediction for each row, and flag rows that break the training pattern."""


@_register_command()
def table(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Files written by fit --save.")],
    output: Annotated[
        str | None, Option("--output", "-o", metavar="PATH", help="Also write a .tex, .docx, .xlsx, .md or .html file.")
    ] = None,
    label: Annotated[RepeatedFlag, Option(metavar="NAME=TEXT", help="What to call a column or a target.")] = None,
    intervals: Annotated[bool, Option("--intervals", help="Show 95% intervals in place of standard errors.")] = False,
    ratios: Annotated[bool, Option("--ratios", help="Show odds ratios and rate ratios, with intervals.")] = False,
    digits: Annotated[int, Option(help="Significant digits.")] = 3,
    json: JsonOption = False,
) -> None:
    """Set saved models side by side, as a table for a paper."""


@_register_command("seed")
def explore(html: Annotated[str, Option(metavar="PATH", help="Where to write the page.")] = "scenes.html") -> None:
    """Write a page of two 3D scenes, for learning and teaching."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    app(windows_expand_args=False)  # Collinea expands globs itself, and `*` in a formula is not a glob
