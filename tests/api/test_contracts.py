"""Interface contracts of verbs, results and user-defined remedies."""

import dataclasses
import doctest
import inspect
import pickle
import re

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import Lasso
from support import assert_close, make_correlated_data, run_cli

import collinea as cl
from collinea.options import OPTION_DECLARATIONS
from collinea.remedies.base import Remedy
from collinea.remedies.least_squares import LeastSquares
from collinea.sklearn import CollineaClassifier, CollineaRegressor, DropCollinear

QUICK = {
    "analyze": {"resamples": 10, "repeats": 1}, "diagnose": {}, "fit": {"remedy": "lasso"}, "path": {},
    "stability": {"resamples": 10}, "compare": {"resamples": 10, "repeats": 1}, "learning_curve": {"repeats": 2},
    "perturb": {}, "error_by_length": {}, "stability_selection": {"pairs": 5}, "summarize": {},
}  # fmt: skip


@pytest.mark.parametrize("name", QUICK)
def test_verb_signature_lists_options_and_rejects_others(diabetes, name):
    verb = getattr(cl, name)
    taken = inspect.signature(verb).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in taken.values())
    assert {"weights", "na_values", "seed"} <= taken.keys()
    for option in OPTION_DECLARATIONS:
        assert (f"    {option}: " in verb.__doc__) == (option in taken)
        if option not in taken:
            with pytest.raises(cl.InputError, match=f"{name} has no use for {option}"):
                verb(diabetes, "target", **{option: 1})
    with pytest.raises(cl.InputError, match="Did you mean 'weights'"):
        verb(diabetes, "target", wieghts="age")


def test_analyze_help_lists_flag_per_option():
    shown = run_cli("analyze", "--help", env={"COLUMNS": "200"}).stdout
    for name in inspect.signature(cl.analyze).parameters.keys() - {"data", "target", "executor"}:
        assert f"--{'std-' * (name == 'errors')}{name.replace('_', '-')}" in shown
        assert OPTION_DECLARATIONS[name][1].help[:30] in shown


@pytest.mark.parametrize("name", QUICK)
def test_result_is_immutable_and_independent_of_input(rng, name):
    x, y = make_correlated_data(rng, 60, 4)
    result = getattr(cl, name)(x, y, **QUICK[name])
    shown, fields = str(result), {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.sources = ()
    x[:], y[:] = np.nan, np.nan
    for copy in (type(result)(**fields), pickle.loads(pickle.dumps(result))):
        assert str(copy) == shown
        assert copy.to_dict() == result.to_dict()


def test_analysis_built_from_components_renders_text_and_html(diabetes, tmp_path):
    whole = cl.analyze(diabetes, "target", resamples=10, repeats=1)
    bare = cl.Analysis(whole.diagnosis, whole.comparison, whole.advice, 442)
    assert str(bare).startswith(str(whole)[:200])
    bare.save_html(tmp_path / "bare.html")
    assert "are tied" in (tmp_path / "bare.html").read_text(encoding="utf-8")


@dataclasses.dataclass(frozen=True, repr=False)
class Halved(Remedy):
    name = "halved"
    title = "half of least squares"

    def solve_path(self, stack, grid):
        return LeastSquares().solve_path(stack, grid) / 2


def test_custom_remedy_with_only_solve_works_in_verbs(diabetes, tmp_path):
    model = cl.fit(diabetes, "target", Halved())
    assert_close(model.coef, cl.fit(diabetes, "target").coef / 2)
    model.save(tmp_path / "model.json")
    assert np.array_equal(cl.load(tmp_path / "model.json").predict(diabetes), model.predict(diabetes))
    analysis = cl.analyze(diabetes, "target", "predict", remedies=["ols", Halved()], resamples=20, repeats=1)
    assert_close(analysis.comparison["halved"].stability.sd, analysis.comparison["ols"].stability.sd / 2)
    assert "half of least squares" in str(analysis)
    analysis.save_html(tmp_path / "report.html")


PUBLIC = [getattr(cl, name) for name in cl.__all__ if name not in ("datasets", "InputError", "UnpredictedRowsWarning")]


@pytest.mark.parametrize(
    "public",
    [*PUBLIC, CollineaRegressor, CollineaClassifier, DropCollinear],
    ids=lambda public_object: public_object.__name__,
)
def test_docstring_documents_all_parameters_and_doctest_passes(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(public)
    explained = {name for names in re.findall(r"^    ([\w, ]+): ", text, re.MULTILINE) for name in names.split(", ")}
    if inspect.isfunction(public) or issubclass(public, Remedy | BaseEstimator):
        assert inspect.signature(public).parameters.keys() <= explained
    example = doctest.DocTestParser().get_doctest(text, {}, public.__name__, None, 0)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted
    assert not outcome.failed


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({"target": ["price", "area"]}, "one target at a time"),
        ({"target": np.ones((240, 2))}, "one target at a time"),
        ({"target": ["price"]}, "Give target='price'"),
        ({"groups": ["kind"]}, "Give groups='kind'"),
        ({"groups": ["kind", "cars"]}, "in time= or absorb="),
        ({"remedy": Lasso()}, "scikit-learn estimator.*lam is twice alpha"),
        ({"remedy": cl.Ridge}, r"as in Ridge\(\)"),
        ({"data": Lasso()}, "must be the rows"),
        ({"remedy": cl.Combine({"both": "ground + upper"}, cl.Ridge(keep="combined"))}, r"^(?!.*\(combined)"),
    ],
)
def test_a_near_miss_says_what_to_do(houses, given, cure):
    with pytest.raises(cl.InputError, match=cure):
        cl.fit(**{"data": houses, "target": "price"} | given)


def test_public_signatures_are_inspectable():
    """Annotations are evaluated lazily, so one that names a type-only import would fail here."""
    public = [public_object for name in dir(cl) if name[0] != "_" and callable(public_object := getattr(cl, name))]
    methods = [
        method
        for public_object in public
        if inspect.isclass(public_object)
        for _, method in inspect.getmembers(public_object, inspect.isfunction)
    ]
    signatures = [inspect.signature(public_object) for public_object in (*filter(inspect.isfunction, public), *methods)]
    assert len(signatures) > 100
