"""Setup shared by all verbs: validating options, loading the data, and holding out test rows."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, wraps
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self, get_args

from collinea.errors import InputError, NeedsRowsError
from collinea.io.read_options import ReadOptions
from collinea.options import OPTION_DECLARATIONS, Options, require_accepted_options, validate_option
from collinea.parallel import open_run_context
from collinea.problem.base import Problem
from collinea.problem.dataset import Dataset
from collinea.problem.factory import create_problem
from collinea.problem.near_duplicate_rows import MAX_ROWS_PER_COLUMN, group_near_duplicate_rows
from collinea.problem.prepare import prepare_dataset
from collinea.problem.row_splitting import merge_split_rows, split_high_frequency_rows
from collinea.problem.variables import resolve_focus_columns
from collinea.progress import open_progress_display
from collinea.remedies.base import Remedy, Trait
from collinea.remedies.bounds import require_slopes_for_bounds
from collinea.remedies.registry import STANDARD_REMEDIES, resolve_remedy
from collinea.resampling.holdout import split_test_set
from collinea.resampling.user_splits import is_row_level_cv
from collinea.result import Result
from collinea.streaming.sources import is_streamed
from collinea.studies.comparison import RemedyGroup

RemediesArgument = Remedy | str | Sequence[Remedy | str] | Mapping[str, Remedy | str] | None
DerivedColumns = tuple[tuple[str, str], ...]


_ARGUMENT_DOCS = {
    "data": "A pandas, polars or pyarrow table, an array, a sparse matrix, a path, a summary, or a statsmodels result.",
    "target": "A column's name, a formula such as 'log(y) ~ a + b*c', or one value for each row.",
    "remedy": "A remedy such as `Ridge(0.1)`, or a name such as 'ridge'. A setting that is left out is tuned.",
}


def wrap_verb[**Arguments, Outcome](function: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
    """Decorate a verb to validate its arguments and run with its `threads` and `progress` options.

    The options in the verb's `**options` annotation are added to its signature and docstring.
    """
    signature = inspect.signature(function)
    *named_parameters, var_keyword = signature.parameters.values()
    options = {name: OPTION_DECLARATIONS[name] for name in get_args(var_keyword.annotation)[0].__annotations__}
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option_type)
        for name, (option_type, option, _) in options.items()
    ]
    accepted = {parameter.name: parameter for parameter in (*named_parameters, *keywords)}
    # `perturb` has an unrelated `errors` parameter: the sizes of measurement errors.
    shared_names = [
        name for name in accepted if name in OPTION_DECLARATIONS and (name != "errors" or accepted[name].default)
    ]
    positional_names = [
        parameter.name for parameter in named_parameters if parameter.kind is not inspect.Parameter.KEYWORD_ONLY
    ]

    @wraps(function)
    def validate_and_call(*arguments: Any, **keyword_arguments: Any) -> Outcome:
        require_accepted_options(keyword_arguments, accepted, function.__name__)
        arguments = (*map(validate_option, positional_names, arguments), *arguments[len(positional_names) :])
        keyword_arguments = {
            name: validate_option(name, value) if name in shared_names else value
            for name, value in keyword_arguments.items()
        }
        progress = keyword_arguments.get("progress") or None
        if progress is None or callable(progress):
            with open_run_context(keyword_arguments.get("threads"), progress):
                return function(*arguments, **keyword_arguments)
        with open_progress_display() as display, open_run_context(keyword_arguments.get("threads"), display):
            return function(*arguments, **keyword_arguments)

    summary, _, example = (inspect.getdoc(function) or "").partition("\n\nExample:")
    summary, _, verb_argument_docs = summary.partition("\n\nArgs:\n")
    arguments = [
        f"    {name}: {_ARGUMENT_DOCS[name]}" for name in accepted if name in _ARGUMENT_DOCS
    ] + verb_argument_docs.splitlines()
    option_docs = (f"    {name}: {OPTION_DECLARATIONS[name][1].help}" for name in shared_names)
    validate_and_call.__doc__ = "\n".join(
        [summary, "", "Args:", *arguments, "", "Options:", *option_docs, f"\nExample:{example}"]
    )
    validate_and_call.__signature__ = signature.replace(parameters=list(accepted.values()))  # type: ignore[attr-defined]
    return validate_and_call


class CallContext:
    """The datasets and problems of one call. After it exits, the caller may modify or delete the input data.

    `resampling_purpose` is why the call will split the rows into folds or resamples, or "" if it will not.
    """

    def __init__(
        self, data: Any, target: Any, options: Mapping[str, Any], test: Any = None, cv: Any = None,
        resampling_purpose: Literal["", "tuning", "evaluation"] = "",
    ) -> None:  # fmt: skip
        has_explicit_weights = options.get("weights") is not None
        data, target, options = unwrap_statsmodels_input(data, target, options)
        self._variance_weights = None if has_explicit_weights else options.get("weights")
        if hasattr(getattr(cv, "index", None), "equals"):
            from collinea.design.table_assembly import require_aligned

            require_aligned({"the data": data, "the target": target, "cv": cv})
        self.options, self._test = Options.from_arguments(options, target=target), test
        if isinstance(test, Real):
            resampling_purpose = "evaluation"
        elif cv is not None and is_row_level_cv(cv):
            resampling_purpose = ""
        self._resampling_purpose = resampling_purpose
        self._dataset_loader = _make_dataset_loader(data, self.options)
        self._dataset_cache: dict[DerivedColumns, tuple[Dataset, Problem | None]] = {}
        self._problem_cache: dict[tuple[int, bool, bool, bool], Problem] = {}
        self.dataset = self._load_dataset(())[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for dataset, _test in () if error else self._dataset_cache.values():
            dataset.store.release_borrowed_rows()

    def _load_dataset(self, derived: DerivedColumns) -> tuple[Dataset, Problem | None]:
        """Return the dataset with the `derived` columns, and its test set if any. Results are cached."""
        if derived not in self._dataset_cache:
            dataset = self._dataset_loader(self.options.replace_options(derived=derived) if derived else self.options)
            if (errors := self.options.errors) != dataset.covariance_type:
                dataset.validate_covariance_type(errors)
                dataset = replace(dataset, covariance_type=errors)
            if dataset.has_target and not dataset.family.is_gaussian:
                dataset = self._prepare_likelihood(dataset)
            if self.options.focus:
                dataset = replace(
                    dataset, layout=resolve_focus_columns(dataset.layout, dataset.design, self.options.focus)
                )
            is_high_dimensional = dataset.row_count < MAX_ROWS_PER_COLUMN * len(dataset.layout.columns)
            if derived:  # all remedies share the folds
                dataset = replace(dataset, near_duplicate_labels=self.dataset.near_duplicate_labels)
            elif self._resampling_purpose == "evaluation" or (self._resampling_purpose and is_high_dimensional):
                dataset = group_near_duplicate_rows(dataset)
            self._dataset_cache[derived] = (dataset, None)
            if self._test is not None:
                training, test = split_test_set(
                    create_problem(split_high_frequency_rows(dataset), self.options.seed), self._test, self.options
                )
                self._dataset_cache[derived] = (merge_split_rows(training), test)
        return self._dataset_cache[derived]

    def _prepare_likelihood(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the scale of a statsmodels GLM's var_weights, and with its offset checked."""
        from collinea.problem.offset_check import check_offset_scale

        if self._variance_weights is not None:
            dataset = dataset.with_variance_weights(self._variance_weights)
        return check_offset_scale(dataset)

    def get_problem(
        self, remedy: Remedy, has_many_samples: bool = False, needs_rows: bool = False, in_folds: bool = False
    ) -> tuple[Problem, Problem | None]:
        """Return the problem for `remedy`, including any derived columns that it needs, and the test set.

        `has_many_samples` means that many resamples will be drawn, `needs_rows` that splits address individual rows,
        and `in_folds` that the rows will be assigned to folds.
        """
        if not self.dataset.has_target:
            raise InputError(
                "A target is needed: a column's name, an array of values, or a formula such as 'y ~ a + b'."
            )
        dataset, test = self._load_dataset(remedy.list_derived_columns(self.dataset.layout.columns))
        if (bounds := remedy.build_bound_array(dataset.layout)) is not None:
            require_slopes_for_bounds(bounds, dataset.layout, dataset.constant_columns)
        dataset = dataset.with_detected_variables if Trait.SELECTS_WHOLE_VARIABLES in remedy.traits else dataset
        in_folds = (in_folds or has_many_samples) and dataset.has_frequency_weights and not needs_rows
        if (key := (id(dataset), has_many_samples, needs_rows, in_folds)) not in self._problem_cache:
            dataset = split_high_frequency_rows(dataset) if in_folds else dataset
            self._problem_cache[key] = create_problem(dataset, self.options.seed, has_many_samples, needs_rows)
        return self._problem_cache[key], test

    def group_remedies(
        self, remedies: Mapping[str, Remedy], has_many_samples: bool, needs_rows: bool = False
    ) -> list[RemedyGroup]:
        """Group `remedies` by the problem that they share."""
        groups: dict[Problem, RemedyGroup] = {}
        for key, remedy in remedies.items():
            problem, test = self.get_problem(remedy, has_many_samples, needs_rows)
            groups.setdefault(problem, RemedyGroup(problem, test, {})).remedies[key] = remedy
        return list(groups.values())


def unwrap_statsmodels_input(data: Any, target: Any, options: Mapping[str, Any]) -> tuple[Any, Any, Mapping[str, Any]]:
    if not type(data).__module__.startswith("statsmodels."):
        return data, target, options
    from collinea.design.statsmodels_adapter import unpack_statsmodels_model

    return unpack_statsmodels_model(data, target, options)


def _make_dataset_loader(data: Any, options: Options) -> Callable[[Options], Dataset]:
    """Return a function that builds the dataset for given options, either in memory or by streaming."""
    if isinstance(data, Result):
        if not hasattr(data, "merge"):
            raise InputError(f"data must be a table, an array, a path or a summary, not a {type(data).__name__}.")
        return data.build_dataset  # type: ignore[attr-defined]
    if hasattr(data, "fit") and not hasattr(data, "columns"):
        raise InputError(f"data must be the rows, and not a {type(data).__name__}, which does not keep them.")
    is_path = isinstance(data, str | os.PathLike)
    is_file = is_path and os.path.isfile(Path(data).expanduser())  # noqa: PTH113
    read_data: Callable[[], Any] = cache(partial(_read_file, data, options)) if is_path else lambda: data

    def load_in_memory(load_options: Options) -> Dataset:
        dataset = prepare_dataset(read_data(), load_options)
        return replace(dataset, sources=(Path(data).expanduser().resolve(),)) if is_path else dataset

    def load_streamed(load_options: Options) -> Dataset:
        from collinea.streaming.table_summary import summarise_table

        if load_options.derived and isinstance(data, Iterator):
            raise InputError("An iterator can be read only once. Write the ratio into the formula, as in I(a/b).")
        try:
            return summarise_table(data, load_options).build_dataset(Options(second_pass=load_options.second_pass))
        except NeedsRowsError:
            if is_stream_requested or not is_file:
                raise
        return load_in_memory(load_options)

    is_stream_requested = options.stream or options.executor is not None
    must_load_in_memory = is_file and (options.stream is False or options.center)
    return load_streamed if is_stream_requested or (not must_load_in_memory and is_streamed(data)) else load_in_memory


def _read_file(path: Any, options: Options) -> Any:
    from collinea.io.files import read_table

    return read_table(path, ReadOptions.from_options(options))


def resolve_remedies(argument: RemediesArgument) -> dict[str, Remedy]:
    """Return the remedies by key. Without a mapping, the key is the first unique one of name, label and repr."""
    if argument is None:
        return dict(STANDARD_REMEDIES)
    if isinstance(argument, Mapping):
        remedies_by_key = {str(key): resolve_remedy(remedy) for key, remedy in argument.items()}
    else:
        remedies = list(
            dict.fromkeys(map(resolve_remedy, argument if isinstance(argument, list | tuple) else [argument]))
        )
        remedies_by_key = {}
        for get_key in (lambda candidate: candidate.name, lambda candidate: candidate.label, repr):
            keys = [get_key(remedy) for remedy in remedies]
            remedies_by_key |= {
                key: candidate
                for key, candidate in zip(keys, remedies)
                if keys.count(key) == 1 and candidate not in remedies_by_key.values()
            }
        remedies_by_key = dict(sorted(remedies_by_key.items(), key=lambda item: remedies.index(item[1])))
    if not remedies_by_key:
        raise InputError("remedies is empty. Give at least one, or None for the standard six.")
    return remedies_by_key
