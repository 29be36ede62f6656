"""Regression tables and the fit statistics that they report."""

import re
import zipfile

import docx
import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from python_calamine import CalamineWorkbook
from support import assert_close, run_cli

import collinea as cl

HOSTILE = r"=1+1 <b>a_b</b> & 5% | $x$ \input{f} [c](d) *e*"


def test_fit_summary_statistics_match_statsmodels(houses):
    model = cl.fit(houses, "price ~ ground + cars", errors="classical")
    reference = smf.ols("price ~ ground + cars", houses.to_pandas()).fit()
    assert_close([model.r2, model.intercept_se], [reference.rsquared, reference.bse["Intercept"]])
    assert_close(model.to_frame()[["low", "high"]], reference.conf_int()[1:])
    actual = cl.table(model).to_frame().set_index("column").loc[reference.params.index]
    assert_close(
        actual[["estimate", "se", "low", "high"]],
        np.column_stack([reference.params, reference.bse, reference.conf_int()]),
    )
    assert_close(actual["p_value"], reference.pvalues)
    text = " ".join(str(cl.fit(houses, "price ~ ground", groups=np.arange(240) // 6)).split())
    assert re.search(r"240 rows in 40 groups.*Intercept \S+ \(SE \S+\).*R² is 0\.\d", text)
    assert cl.fit(houses, "price", "ridge").intercept_se is None


def test_table_omits_invalid_inference_and_lists_fixed_effects(houses):
    models = {"all": cl.fit(houses, "price"), "ridge": cl.fit(houses, "price", "ridge")}
    models |= {"drop": cl.fit(houses, "price", cl.Drop("area")), "within": cl.fit(houses, "price ~ cars | kind")}
    frame = cl.table(models).to_frame().set_index(["model", "column"])
    assert frame.loc["all"].loc[["ground", "upper", "area"]].drop(columns="remark").isna().all(axis=None)
    assert frame.loc[["ridge", "drop"], "p_value"].isna().all()
    assert frame.loc[("ridge", "area"), "remark"] == "set by the remedy"
    assert not {("drop", "area"), ("within", "Intercept")} & set(frame.index)
    assert "*" not in str(cl.table([models["ridge"], models["drop"]]))
    assert re.search(r"kind effects( +as dummies){3} +yes", str(cl.table(models)))


def test_table_ratios_are_exponentiated_and_separation_is_infinite():
    table = {"y": [0, 0, 1, 2, 2, 5], "z": [1, 1, 0, 0, 0, 0], "x": [1, 2, 1, 2, 3, 4]}
    made = cl.table(model := cl.fit(table, "y", family="poisson"), ratios=True)
    assert re.search(r"z +∞", str(made))
    assert_close(
        made.to_frame().loc[1, ["estimate", "low", "high"]].astype(float), np.exp([0.515189, *model.interval[1]]), 1e-6
    )


def test_table_all_formats_contain_cells_and_escape_names(houses, tmp_path):
    data = houses.select("price", pl.col("ground").alias(HOSTILE), "kind")
    made = cl.table({HOSTILE: cl.fit(data, "price"), "Lasso": cl.fit(data, "price", "lasso")}, labels={"kind": "Type"})
    for suffix in ("tex", "docx", "xlsx", "md", "html"):
        made.save(tmp_path / f"table.{suffix}")
    value = re.search(r"0\.\d+", str(made))[0]
    cells = [cell.text for row in docx.Document(tmp_path / "table.docx").tables[0].rows for cell in row.cells]
    assert cells.count(HOSTILE) == 2
    assert any(cell.startswith(f"{value}***\n(") for cell in cells)
    book = CalamineWorkbook.from_path(tmp_path / "table.xlsx")
    assert book.get_sheet_by_name("Table").to_python()[2][:2] == [HOSTILE, f"{value}***"]
    assert_close(book.get_sheet_by_name("Numbers").to_python()[1][2], made.entries[0].estimate)
    assert b"<f>" not in b"".join(
        zipfile.ZipFile(tmp_path / "table.xlsx").read(f"xl/worksheets/sheet{k}.xml") for k in "12"
    )
    tex, markdown, page = (
        (tmp_path / f"table.{suffix}").read_text(encoding="utf-8") for suffix in ("tex", "md", "html")
    )
    assert all(value in text and "<b>" not in text and "Type" in text for text in (tex, markdown, page))
    assert r"\input" not in tex
    assert r"a\_b" in tex
    assert r"\& 5\%" in tex
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines() if line.startswith("|")} == {4}


def test_table_command_prints_and_saves_table(houses, tmp_path):
    for remedy in ("ols", "pls"):
        cl.fit(houses, "price ~ ground + cars", remedy).save(tmp_path / f"{remedy}.json")
    result = run_cli(
        "table", tmp_path / "ols.json", tmp_path / "pls.json", "-o", tmp_path / "t.md", "--label", "cars=Cars"
    )
    assert re.search(r"ols +pls.*Cars", result.stdout, re.DOTALL)
    assert "| Cars" in (tmp_path / "t.md").read_text(encoding="utf-8")


def test_table_accepts_comparison_and_rejects_invalid_arguments(houses, tmp_path):
    model = cl.fit(houses, "price")
    assert list(cl.table(cl.compare(houses, "price", ["ols", "pcr"], 2, repeats=1)).models) == ["ols", "pcr"]
    for call, message in [
        (lambda: cl.table(cl.diagnose(houses, "price")), "not Diagnosis"),
        (lambda: cl.table([]), "not nothing"),
        (lambda: cl.table(model, ratios=True), "all linear"),
        (lambda: cl.table(model, labels={"grund": "Ground"}), "Did you mean 'ground'"),
        (lambda: cl.table(model).save(tmp_path / "table.pdf"), "must end in .tex"),
    ]:
        with pytest.raises(cl.InputError, match=message):
            call()


def test_table_distinguishes_column_named_intercept(houses):
    made = cl.table(cl.fit(houses.rename({"cars": "Intercept"}), "price ~ Intercept"))
    assert re.search(r"\nIntercept +\d.*\n\(Intercept\) +\d", str(made), re.DOTALL)
