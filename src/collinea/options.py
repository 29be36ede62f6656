"""The declaration of every option, from which the verbs' signatures, help, validation and CLI flags are derived.

This module imports no numerical library, so that `collinea --help` is fast.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self, TypedDict, get_args, get_origin

from collinea.errors import InputError, build_unknown_name_error, require_choice, require_count, require_number
from collinea.parallel import ProgressCallback
from collinea.scalars import format_level, round_to_float32


@dataclass(frozen=True)
class Option:
    """The help text, default and validator of one option."""

    help: str
    default: Any = None
    check: Callable[[str, Any], Any] | None = None
    """Takes the option's name and value, and returns the normalised value. A `Literal` or a `bool` needs none."""
    metavar: str | None = None
    """The placeholder for the CLI flag's value, if that is not simply the option's type."""


@dataclass(frozen=True)
class MissingCodes:
    """The option `na_values`, with each value as text."""

    global_codes: tuple[str, ...] = ()
    """Codes for every column, in addition to the default missing-value tokens."""
    codes_by_column: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Codes for individual columns, which replace the default tokens."""

    @staticmethod
    def from_option(value: Any) -> MissingCodes | None:
        if value is None or isinstance(value, MissingCodes):
            return value
        if isinstance(value, Mapping):
            return MissingCodes((), {str(name): _parse_missing_codes(values) for name, values in value.items()})
        return MissingCodes(_parse_missing_codes(value))

    @property
    def all_codes(self) -> tuple[str, ...]:
        return self.global_codes + tuple(code for codes in self.codes_by_column.values() for code in codes)


def expand_missing_code(code: str, is_float32: bool = False) -> set[float]:
    """Return the numbers that the `na_values` entry `code` matches; none if it is not a number.

    A code such as -999.9 also matches its float32 rounding, which survives conversion to float64. The rounding of a
    whole number can be another valid value, so that matches only in a column for which `is_float32` holds.
    """
    try:
        value = float(code)
    except ValueError:
        return set()
    is_exact_integer = value.is_integer() and abs(value) < 2**53
    return {value} if is_exact_integer and not is_float32 else {value, round_to_float32(value)}


def _parse_missing_codes(codes: Any) -> tuple[str, ...]:
    values = list(codes) if isinstance(codes, Iterable) and not isinstance(codes, str) else [codes]
    for value in values:
        if not isinstance(value, str | Real):
            raise InputError(
                f"na_values takes numbers and text, as in [-999, 'n.d.'] or {{'age': [0]}}, not {value!r}."
            )
    return tuple(value.strip() if isinstance(value, str) else str(value).removesuffix(".0") for value in values)


def parse_column_names(option: str, value: Any) -> tuple[str, ...]:
    """Return `value`, which is None, one column name or several, as a tuple of names."""
    if value is None or isinstance(value, str | Real):
        return () if value is None else (str(value),)
    if not isinstance(value, Iterable):
        raise InputError(f"{option} takes column names, not {value!r}.")
    return tuple(map(str, value))


def _validate_encoding(_: str, value: Any) -> Any:
    try:
        "".encode(codecs.lookup(value).name)
    except LookupError, TypeError:
        raise InputError(f"There is no encoding named {value!r}. Try utf-8 or cp1252.") from None
    return value


def _parse_delimiter(_: str, value: Any) -> Any:
    value = "\t" if value in ("tab", r"\t") else value
    if not isinstance(value, str) or len(value.encode()) != 1 or value in '"\r\n':
        raise InputError(f"delimiter must be one character, or 'tab', not {value!r}.")
    return value


def _parse_factors(option: str, value: Any) -> Any:
    """Normalise to a tuple with each factor's name or values, or to a dict of values by name."""
    if isinstance(value, str | Mapping):
        return (value,) if isinstance(value, str) else {str(name): item for name, item in value.items()}
    if hasattr(value, "columns"):
        return {str(name): value[name] for name in getattr(value, "column_names", value.columns)}
    if len(getattr(value, "shape", ())) == 2:
        return tuple(value.T)
    if not isinstance(value, Iterable):
        raise InputError(f"{option} takes column names, or one label for each row, not {value!r}.")
    has_multiple_factors = isinstance(value, list | tuple) and all(isinstance(item, Iterable) for item in value[:1])
    return tuple(value) if has_multiple_factors else (value,)


def _parse_reference_levels(option: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InputError(f"{option} takes a dict from a factor to a level, as in {{'region': 'west'}}, not {value!r}.")
    return {str(name): format_level(level) for name, level in value.items()}


def _convert_iterator_to_list(_: str, value: Any) -> Any:
    """Materialise an iterator of splits as a list, so that it can be iterated repeatedly."""
    return list(value) if isinstance(value, Iterator) else value


_require_nonnegative_integer = partial(require_count, minimum=0)
ColumnNames = str | Sequence[str] | None
MissingPolicy = Literal["drop", "impute", "level", "error"]
FamilyName = Literal["gaussian", "binomial", "poisson"]
TuningRule = Literal["min", "1se", "stable"]
CovarianceType = Literal["robust", "classical", "hc1", "hc3", "cluster", "hac"]
Goal = Literal["explain", "predict", "select"]


class ReadingOptions(TypedDict, total=False):
    """Reading the file"""

    encoding: Annotated[str | None, Option("Such as utf-8 or cp1252.", check=_validate_encoding)]
    delimiter: Annotated[str | None, Option("One character, or 'tab'.", check=_parse_delimiter)]
    decimal: Annotated[Literal[".", ","], Option("The decimal mark.")]
    sheet: Annotated[str | int | None, Option("A workbook's sheet, by name or by number from 1.", metavar="NAME")]
    skip_rows: Annotated[int | None, Option("Rows above the header.", check=_require_nonnegative_integer)]
    na_values: Annotated[
        Any,
        Option(
            "Values that mean missing, in every column or, by name, in some.",
            check=lambda _, value: MissingCodes.from_option(value),
            metavar="[NAME=]VALUES",
        ),
    ]


class ColumnOptions(TypedDict, total=False):
    """Rows and columns"""

    family: Annotated[FamilyName, Option("By default binomial for a target with two values, and otherwise gaussian.")]
    event: Annotated[Any, Option("The target's value that counts as 1.", metavar="VALUE")]
    offset: Annotated[Any, Option("Added to the linear predictor, such as log(years).", metavar="EXPRESSION")]
    exclude: Annotated[ColumnNames, Option("Columns to leave out.", (), parse_column_names, "NAMES")]
    categorical: Annotated[ColumnNames, Option("Columns to treat as factors.", (), parse_column_names, "NAMES")]
    reference: Annotated[
        Any,
        Option("The reference level of some factors, by name.", check=_parse_reference_levels, metavar="NAME=LEVEL"),
    ]
    weights: Annotated[Any, Option("A column of sampling or precision weights.", metavar="NAME")]
    freq_weights: Annotated[Any, Option("A column that counts how often each row was seen.", metavar="NAME")]
    groups: Annotated[Any, Option("A column of groups that are never divided.", metavar="NAME")]
    time: Annotated[Any, Option("A column of times. Splits then go forward.", metavar="NAME")]
    absorb: Annotated[
        Any, Option("Factors whose effects are removed, unpenalised.", check=_parse_factors, metavar="NAMES")
    ]
    missing: Annotated[MissingPolicy, Option("What to do with missing values.", "drop")]
    scale: Annotated[bool, Option("Divide columns by their standard deviation.", True)]
    intercept: Annotated[bool, Option("Fit an intercept.", True)]
    center: Annotated[bool, Option("Centre columns before a formula's powers and products.", False)]


class RunOptions(TypedDict, total=False):
    """Running"""

    seed: Annotated[int, Option("Fixes folds and resamples.", 0, _require_nonnegative_integer)]
    threads: Annotated[int | None, Option("Changes the speed, never the numbers.", check=require_count)]
    progress: Annotated[bool | ProgressCallback | None, Option("Show progress on long work.", False)]


class StreamOptions(TypedDict, total=False):
    """Large data"""

    stream: Annotated[bool | None, Option("Read in batches. By default, large input is.")]
    executor: Annotated[Executor | None, Option("Workers that read the files.")]


class RereadOptions(TypedDict, total=False):
    """Large data"""

    second_pass: Annotated[bool, Option("Read a stream again, for influential rows.", True)]


class StudyOptions(TypedDict, total=False):
    """Tuning and evidence"""

    # Each verb declares the options that it takes from this group, with its own defaults.
    errors: Annotated[CovarianceType, Option("The kind of standard errors.", "robust")]
    goal: Annotated[Goal, Option("What the advice is for.", "explain")]
    remedies: Annotated[Any, Option("The remedies to compare, such as ols, ridge and lasso.", metavar="NAMES")]
    protect: Annotated[ColumnNames, Option("Columns that are never dropped.", (), parse_column_names, "NAMES")]
    max_terms: Annotated[int | None, Option("The most variables to select, beside any in focus.", check=require_count)]
    resamples: Annotated[int | None, Option("Bootstrap resamples.")]
    cv: Annotated[Any, Option("A count of folds, or 'loo'.", check=_convert_iterator_to_list, metavar="FOLDS")]
    repeats: Annotated[int | None, Option("Repeats of the cross-validation.", check=require_count)]
    rule: Annotated[TuningRule, Option("How a setting is chosen.", "min")]
    stable_factor: Annotated[
        float,
        Option(
            "The spread that the stable rule allows, in units of σ/√n.",
            2.0,
            partial(require_number, low=0, strict=True),
        ),
    ]
    retune: Annotated[bool, Option("Tune anew inside each resample.", True)]
    group_correlation: Annotated[
        float,
        Option("The correlation from which columns are substitutes.", 0.9, partial(require_number, low=0, high=1)),
    ]
    test: Annotated[Any, Option("A share of rows, or a second table, scored once at the end.", metavar="SHARE|FILE")]


class FocusOptions(TypedDict, total=False):
    """Rows and columns"""

    focus: Annotated[
        ColumnNames,
        Option(
            "Columns that you care about. They come first, and are never penalised.", (), parse_column_names, "NAMES"
        ),
    ]


class InMemoryOptions(ReadingOptions, ColumnOptions, RunOptions):
    """The options of a verb that needs the rows in memory."""


class OnePassOptions(InMemoryOptions, FocusOptions, StreamOptions):
    """The options of a verb that needs only sufficient statistics."""


class AllOptions(OnePassOptions, RereadOptions):
    """The options of a verb that makes a second pass over the rows where it can."""


PER_ROW_OPTIONS = ("target", "weights", "groups", "time", "offset")
"""The options that take a column name, or one value for each row."""
OPTION_DECLARATIONS: dict[str, tuple[Any, Option, str]] = {
    name: (get_args(annotation)[0], get_args(annotation)[1], group.__doc__ or "")
    for group in (StudyOptions, FocusOptions, ColumnOptions, ReadingOptions, StreamOptions, RereadOptions, RunOptions)
    for name, annotation in group.__annotations__.items()
}
"""Each option's type, its declaration, and the title of its group."""


def validate_option(name: str, value: Any) -> Any:
    """Validate and normalise the argument `name`. The value of an undeclared name is returned unchanged."""
    if name not in OPTION_DECLARATIONS:
        return value
    option_type, option, _ = OPTION_DECLARATIONS[name]
    if value is None and option.default is None:
        return None
    if get_origin(option_type) is Literal:
        require_choice(
            name, value := "impute" if (name, value) == ("missing", "mean") else value, get_args(option_type)
        )
    elif option_type is bool and value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return option.check(name, value) if option.check else value


def require_accepted_options(names: Iterable[str], accepted: Mapping[str, Any], caller_name: str) -> None:
    """Raise `InputError` if any of `names` is not in `accepted`."""
    for name in names:
        if name not in accepted:
            raise (
                InputError(f"{caller_name} has no use for {name}.")
                if name in OPTION_DECLARATIONS
                else build_unknown_name_error(name, accepted, "option")
            )


class Options(SimpleNamespace):
    """Validated option values as attributes, with the declared defaults. `vars` returns only those that were set."""

    target: Any = None
    """A column's name, a formula, values, or None."""
    has_frequency_weights = False
    """Whether `weights` holds the user's `freq_weights`."""
    derived: tuple[tuple[str, str], ...] = ()
    """Names and expressions of the extra columns, such as a ratio, that a remedy needs."""

    @staticmethod
    def from_arguments(arguments: Mapping[str, Any], **overrides: Any) -> Options:
        """Build the options, storing `freq_weights` as `weights` with `has_frequency_weights` set."""
        options = {name: value for name, value in arguments.items() if name != "freq_weights"} | overrides
        if arguments.get("freq_weights") is None:
            return Options(**options)
        if arguments.get("weights") is not None:
            raise InputError("Give weights, for sampling or precision weights, or freq_weights, for counts; not both.")
        return Options(**options | {"weights": arguments["freq_weights"], "has_frequency_weights": True})

    def replace_options(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def select_groups(self, *groups: Any) -> dict[str, Any]:
        """Return the options that were set and that belong to any of the TypedDicts `groups`."""
        return {
            name: value for name, value in vars(self).items() if any(name in group.__annotations__ for group in groups)
        }


for _name, (_, _option, _) in OPTION_DECLARATIONS.items():
    setattr(Options, _name, _option.default)
