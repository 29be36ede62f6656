"""Results as text, data, figures and pages."""

import html
import json
import re
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_correlated_data

import collinea as cl
from collinea.report.labels import abbreviate_names
from collinea.report.study_figures import build_selection_figure

NUMBER = r"(?<![\w.])\d+(?:,\d{3}\b)*(?:\.\d+)?(?:e[-+]?\d+)?"


@pytest.mark.parametrize("shape", [(60, 1), (60, 8), (20, 70)])
def test_results_print_serialize_and_plot(rng, tmp_path, shape):
    x, y = make_correlated_data(rng, *shape)
    y += 5 * x[:, 0]  # so that the shortlist is not empty
    analysis, model = cl.analyze(x, y, "select", resamples=20, repeats=2), cl.fit(x, y, "lasso")
    drawn = [
        analysis,
        analysis.comparison,
        model,
        cl.fit(x, y),
        model.tuning,
        model.check(x),
        *(cl.path(x, y, name) for name in ("ols", "pls", "enet")),
        cl.stability(x, y, "lasso", 20),
        cl.learning_curve(x, y, repeats=3),
        cl.perturb(x, y),
        cl.simulate(),
        cl.error_by_length(x, y),
    ]
    for result in (
        *drawn,
        analysis.diagnosis,
        analysis.advice,
        analysis.advice.shortlist,
        cl.summarize(x, y),
        cl.stability_selection(x, y, pairs=5),
    ):
        assert 0 < max(map(len, repr(result).splitlines())) <= 100
        assert re.search("<table>|<p ", result._repr_html_())
        assert json.dumps(result.to_dict(), allow_nan=False)
        assert len(result.to_frame())
    for result in drawn:
        assert result.plot().data
    analysis.save_html(tmp_path / "report.html")
    assert not re.search(r">[^<]*\bnan\b[^<]*<", (tmp_path / "report.html").read_text().partition("</main>")[0])


def test_plot_looks_up_figure_by_name(diabetes):
    analysis = cl.analyze(diabetes, "target", resamples=20, repeats=1)
    assert analysis.plot("path_lasso").layout.title.text == "Lasso"
    assert analysis.plot("trough").data[0].type == "surface"
    with pytest.raises(cl.InputError, match="Did you mean 'trough'"):
        analysis.plot("trogh")


def test_save_html_many_columns_has_bounded_size(rng, tmp_path):
    x, y = make_correlated_data(rng, 40, 10_000)
    cl.analyze(x, y, resamples=10, cv=2, repeats=1).save_html(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 10e6


@pytest.mark.parametrize("name", ["diabetes", "logistic", "panel", "bounds", "wide"])
def test_report_numbers_and_captions_are_in_json(rng, diabetes, houses, tmp_path, name):
    table, target, options = {
        "diabetes": (diabetes, "target", {"test": 0.2}),
        "logistic": (houses, "pool", {"goal": "select"}),
        "panel": (houses, "price ~ ground + upper + area + garage + kind | cars", {}),
        "bounds": (diabetes, "target", {"remedies": ["ols", cl.Ridge(lower=0)], "goal": "predict"}),
        "wide": (*make_correlated_data(rng, 30, 60), {}),
    }[name]
    analysis = cl.analyze(table, target, resamples=20, repeats=2, **options)
    analysis.save_html(tmp_path / "report.html")
    data, page = (
        json.dumps(analysis.to_dict(), ensure_ascii=False),
        (tmp_path / "report.html").read_text(encoding="utf-8"),
    )
    known = np.abs([float(text.replace(",", "")) for text in re.findall(NUMBER, data)])
    cells = re.findall(r"<td[^>]*>([^<]*)<", page.partition("</main>")[0])
    assert len(cells) > 100
    for text in re.findall(NUMBER, html.unescape(" ".join(cells))):
        value = Decimal(text.replace(",", ""))
        differences = np.abs(np.outer([1, 100], known) - float(value))  # a share may be shown as a percentage
        assert differences.min() <= 0.5001 * 10.0 ** value.as_tuple().exponent, text
    for caption in re.findall(r"<figcaption>(?:<output>.*?</output> )?(.*?)</figcaption>", page):
        assert json.dumps(html.unescape(caption), ensure_ascii=False) in data


def test_stable_ridge_equal_to_predictive_ridge_has_one_marker(rng, tmp_path):
    x = make_correlated_data(rng, 60, 12, 0.9)[0]
    analysis = cl.analyze(x, x[:, :4].sum(axis=1) + 4 * rng.standard_normal(60), resamples=50, repeats=2)
    stable = analysis.lazy_studies.stable_ridge
    assert stable.tuning.chosen < stable.tuning.best
    assert stable.remedy == analysis.advice.remedy == analysis.stabilities["stable ridge"].remedy
    marks = {shape.label.text: shape.x0 for shape in analysis.plot("path_ridge").layout.shapes}
    assert list(marks) == [f"to predict, and stable: {stable.setting:g}"]
    assert "stable ridge" not in [trace.name for trace in analysis.plot("filter_factors").data]


def test_distinct_stable_ridge_is_marked_and_plotted(diabetes):
    analysis = cl.analyze(diabetes, "target", resamples=50, repeats=1)
    penalty, eigenvalues = analysis.advice.remedy.lam, analysis.diagnosis.eigenvalues
    marks = {shape.label.text: shape.x0 for shape in analysis.plot("path_ridge").layout.shapes}
    assert marks[f"stable ridge: {penalty:g}"] == penalty
    drawn = {trace.name: trace.y for trace in analysis.plot("filter_factors").data}
    assert drawn["stable ridge"] == pytest.approx(eigenvalues / (eigenvalues + penalty), rel=1e-4)
    ticks = analysis.plot("coefficients").data[-1]
    assert ticks.name == "stable ridge (advised)"
    expected = dict(zip(analysis.diagnosis.columns, cl.fit(diabetes, "target", analysis.advice.remedy).coef_std))
    assert dict(zip(ticks.hovertext, ticks.x)) == pytest.approx(expected, rel=1e-4)


def test_coefficient_plot_groups_by_dependency_and_marks_verdicts(houses):
    diagnosis = cl.diagnose(houses, "price")
    figure = diagnosis.plot("coefficients")
    tick_positions = dict(zip(figure.layout.yaxis.ticktext, figure.layout.yaxis.tickvals))
    bands = [{name for name, y in tick_positions.items() if shape.y0 < y < shape.y1} for shape in figure.layout.shapes]
    assert bands == [{"ground", "upper", "area"}, {"cars", "garage"}]
    assert {note.y for note in figure.layout.annotations if "not estimable" in note.text} == {
        tick_positions[n] for n in bands[0]
    }
    for trace in (trace for trace in figure.data if trace.hovertext):
        for name, x in zip(trace.hovertext, trace.x):
            assert diagnosis.verdicts[name] == trace.name
            assert x == pytest.approx((diagnosis.coef * diagnosis.sd)[diagnosis.columns.index(name)], rel=1e-4)


@given(
    st.lists(
        st.lists(st.sampled_from(["Exterior", ".", "1st", "_", "[CBlock]", "é", "score" * 9]), min_size=1).map("".join),
        unique=True,
    )
)
def test_short_names_stay_distinct(names):
    short = abbreviate_names(names, 18)
    assert len(set(short)) == len(names)
    assert all(len(own) <= 24 and (own == name or len(name) > 18) for own, name in zip(short, names))


def test_selection_figure_caption_names_plotted_column(rng):
    figure = build_selection_figure(cl.stability(*make_correlated_data(rng, 60, 200, 0.97), cl.Lasso(0.05), 40))
    assert figure.caption.split()[0] in figure.plots[0].names
