"""Export of regression tables. Libraries write each format, and receive every name escaped or marked as text."""

import io
import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from collinea.errors import InputError
from collinea.model.table import RegressionTable
from collinea.report import pages
from collinea.report.table_text import FormattedTable, build_table_blocks, format_regression_table
from collinea.storage import TABLE_FORMATS, open_atomic_writer
from collinea.text import format_list


def save_table(table: RegressionTable, path: str | os.PathLike[str]) -> None:
    """Write `table` to `path`, in the format that its suffix indicates."""
    format_by_suffix = {suffix: format_name for format_name, suffix in TABLE_FORMATS.items()}
    if (format_name := format_by_suffix.get(Path(path).suffix.lower())) is None:
        raise InputError(
            f"A table's file name must end in {format_list(list(format_by_suffix), conjunction='or')}, and {path} does "
            "not."
        )
    try:
        content = _RENDERERS[format_name](table)
    except ImportError:
        raise InputError(f"To write {format_name} tables, install Collinea with its extra [tables].") from None
    with open_atomic_writer(path, format_name, table.sources) as file:
        file.write(content)


def _build_mtable(formatted: FormattedTable, escape: Callable[[str], str]) -> Any:
    """Convert `formatted` to a `maketables.MTable`, applying `escape` to each line of text."""
    import pandas  # type: ignore[import-untyped]
    from maketables import MTable

    def escape_rows(rows: list[list[str]]) -> list[list[str]]:
        return [["\n".join(map(escape, cell.split("\n"))) for cell in row] for row in rows]

    rows, row_groups = (
        escape_rows([*formatted.coefficients, *formatted.summary_rows]),
        ["coefficients"] * len(formatted.coefficients),
    )
    index = pandas.MultiIndex.from_arrays(
        [row_groups + ["facts"] * len(formatted.summary_rows), [row[0] for row in rows]]
    )
    columns = pandas.MultiIndex.from_arrays([row[1:] for row in escape_rows(formatted.header)])
    frame = pandas.DataFrame([row[1:] for row in rows], index, columns)
    return MTable(frame, notes=" ".join(map(escape, formatted.notes)), rgroup_display=False)


def _render_latex(table: RegressionTable) -> bytes:
    from pylatexenc.latexencode import UnicodeToLatexEncoder

    encoder = UnicodeToLatexEncoder(unknown_char_warning=False)

    def escape_latex(text: str) -> str:
        # After the line break that ends a row, LaTeX would parse a leading "[" or "*" as part of that command.
        text = ("{}" if text.startswith(("[", "*")) else "") + encoder.unicode_to_latex(text)
        return re.sub(r"(?<![\w}])-(?=\d)", "$-$", text).replace("--", "-{}-").replace("|", r"\textbar{}")

    requirements_comment = (
        "% Needs the packages booktabs, makecell and threeparttable; and XeLaTeX for scripts such as Chinese.\n"
    )
    return (
        requirements_comment
        + _build_mtable(format_regression_table(table), escape_latex).make("tex", tex_style={"tab_width": None})
        + "\n"
    ).encode()


def _render_docx(table: RegressionTable) -> bytes:
    _build_mtable(format_regression_table(table), str).make("docx").save(buffer := io.BytesIO())
    return buffer.getvalue()


def _render_xlsx(table: RegressionTable) -> bytes:
    """Render a workbook with the formatted table on one worksheet and its numeric values on a second."""
    from xlsxwriter import Workbook

    formatted, buffer, entries = format_regression_table(table), io.BytesIO(), table.to_dict()["entries"]
    with Workbook(buffer, {"strings_to_formulas": False, "strings_to_urls": False, "in_memory": True}) as workbook:
        worksheet, rows = workbook.add_worksheet("Table"), [*formatted.header, *formatted.single_line_rows]
        border_rows = (len(formatted.header) - 1, len(rows) - len(formatted.summary_rows) - 1, len(rows) - 1)
        for i, row in enumerate(rows):
            for j, text in enumerate(row):
                cell_format = {
                    "align": "center" if j else "left",
                    "bold": i < len(formatted.header),
                    "bottom": int(i in border_rows),
                }
                worksheet.write_string(i, j, text, workbook.add_format(cell_format))
        widths = [max(map(len, cells)) + 3 for cells in zip(*rows)]
        for j, width in enumerate(widths):
            worksheet.set_column(j, j, width)
        lines = (line for note in formatted.notes for line in textwrap.wrap(note, max(sum(widths), 60)))
        for i, line in enumerate(lines, len(rows) + 1):
            worksheet.write_string(i, 0, line)
        worksheet.fit_to_pages(1, 0)
        worksheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        worksheet = workbook.add_worksheet("Numbers")
        for i, values in enumerate([list(table.as_columns()), *(entry.values() for entry in entries)]):
            for j, value in enumerate(values):
                (worksheet.write_string if isinstance(value, str) else worksheet.write)(i, j, value)
        worksheet.autofit()
    return buffer.getvalue()


def _render_markdown(table: RegressionTable) -> bytes:
    from tabulate import tabulate  # type: ignore[import-untyped]

    def escape_markdown(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~$&@^#]|:(?=/)|(?<=www)\.", r"\\\g<0>", text)

    formatted = format_regression_table(table)
    targets, keys = formatted.header
    header, *rows = (
        [escape_markdown(cell) for cell in row] for row in (keys, ["Target", *targets[1:]], *formatted.single_line_rows)
    )
    markdown_table = tabulate(
        rows, header, "pipe", disable_numparse=True, colalign=["left", *["center"] * len(table.models)]
    )
    return f"{markdown_table}\n\n{escape_markdown(' '.join(formatted.notes))}\n".encode()


def _render_html(table: RegressionTable) -> bytes:
    return pages.render_page("Regression table", "", build_table_blocks(table)).encode()


_RENDERERS = {
    "LaTeX": _render_latex,
    "Word": _render_docx,
    "Excel": _render_xlsx,
    "Markdown": _render_markdown,
    "HTML": _render_html,
}
