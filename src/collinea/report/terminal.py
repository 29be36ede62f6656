"""Terminal rendering of blocks, at most 100 columns wide except for code.

User-supplied names are never interpreted as markup or control codes.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from rich import box, table
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from collinea.report.blocks import (
    MAX_TABLE_ROWS,
    Abridged,
    Block,
    Bullets,
    Card,
    Collapsible,
    Heading,
    Paragraph,
    TextTable,
    resolve_abridged_blocks,
    transform_block_text,
)
from collinea.report.wrapping import has_inline_code, is_shell_command, replace_outside_code, wrap_code, wrap_prose
from collinea.text import escape_control_characters, format_count, sanitize_for_stdout

MAX_WIDTH = 100
MAX_LINES = 60
"""About one screen. Output is truncated to fit, unless full output is requested."""
_ROW_LIMITS = (30, 20, 14, 11, 9)
_FINDING_LIMITS = (9, 8, 7, 6, 5, 4)
_LONG_NAME_PATTERN = re.compile(r"[\w.]{29,}\w")
_TRUNCATION_NOTE = "full() gives the rest."
_PARAGRAPH_STYLES = {
    "plain": "",
    "lead": "bold",
    "notice": "yellow",
    "aside": "dim",
    "equation": "bold cyan",
    "code": "cyan",
}
_VERDICT_STYLES = {"determined": "green", "entangled": "yellow", "not estimable": "red", "imprecise": "dim"}


def _make_text(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style=style, overflow="fold")


def _render_block(block: Block, max_rows: int, width: int) -> Iterator[RenderableType]:
    match block:
        case Heading(text):
            yield _make_text(text, "bold underline")
        case Paragraph(text, "code"):
            code = text if is_shell_command(text) else _escape_unencodable(text)
            yield from _render_lines(wrap_code(escape_control_characters(code), width), _PARAGRAPH_STYLES["code"])
        case Paragraph(text, style) if style != "equation" and has_inline_code(text):
            yield from _render_lines(wrap_prose(escape_control_characters(text), width), _PARAGRAPH_STYLES[style])
        case Paragraph(text, style):
            yield _make_text(text, _PARAGRAPH_STYLES[style])
        case Bullets(items, title):
            if title:
                yield _make_text(title, "bold")
            for item in items:
                yield from _render_bullet(item, width)
        case Card(blocks):
            yield Padding(
                Group(*(part for inner in blocks for part in _render_block(inner, max_rows, width))),
                (0, 0, 0, 2),
                expand=False,
            )
        case Collapsible(title, blocks):
            yield _make_text(title, "bold")
            yield from (part for inner in blocks for part in _render_block(inner, max_rows, width))
        case TextTable():
            yield from _render_table(block, max_rows)


def _render_lines(lines: Iterable[str], style: str = "") -> Iterator[Text]:
    """Yield lines that are already wrapped, so that rich neither folds nor crops them."""
    return (Text(line, style=style, no_wrap=True, overflow="ignore") for line in lines)


def _render_bullet(item: str, width: int) -> Iterator[RenderableType]:
    if has_inline_code(item):
        first, *rest = wrap_prose(escape_control_characters(item), width - 2)
        yield from _render_lines([f"• {first}", *(f"  {line}" for line in rest)])
    else:
        grid = table.Table.grid(padding=(0, 1))
        grid.add_row("•", _make_text(item))
        yield grid


def _escape_unencodable(python_code: str) -> str:
    """Escape the characters that standard output cannot encode, which `sanitize_for_stdout` would replace."""
    return "".join(char if sanitize_for_stdout(char) == char else ascii(char)[1:-1] for char in python_code)


def _render_table(block: TextTable, max_rows: int) -> Iterator[RenderableType]:
    if block.title:
        yield _make_text(block.title, "dim")
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header, alignment in zip(block.headers, block.align):
        grid.add_column(_make_text(header), justify="right" if alignment == "r" else "left", overflow="fold")
    for row in block.select_top_rows(max_rows):
        grid.add_row(*(_make_text(cell, _VERDICT_STYLES.get(cell, "") if i else "") for i, cell in enumerate(row)))
    yield grid
    if (hidden_row_count := max(block.total_row_count, len(block.rows)) - len(block.select_top_rows(max_rows))) > 0:
        yield _make_text(f"… and {format_count(hidden_row_count, 'more row')}.", "dim")


def supports_colour() -> bool:
    console = Console()
    return console.is_terminal and not console.no_color and not console.is_dumb_terminal


def render_text(
    blocks: Sequence[Block],
    width: int = MAX_WIDTH,
    colour: bool = False,
    full: bool = False,
    reword: Callable[[str], str] = str,
) -> str:
    """Render `blocks` as text, truncated to about one screen unless `full`.

    `reword` is applied to the prose, for example to replace Python options with command-line flags.
    """
    resolved_blocks = [transform_block_text(block, reword) for block in resolve_abridged_blocks(blocks, full)]
    width = min(width, MAX_WIDTH)
    if full:
        return _render_to_string(resolved_blocks, MAX_TABLE_ROWS, width, colour)
    is_abridged = any(isinstance(block, Abridged) and block.blocks for block in blocks)
    for truncated_blocks, max_rows, is_truncated in _iter_truncations(resolved_blocks):
        footer = [Paragraph(reword(_TRUNCATION_NOTE), "aside")] if is_truncated or is_abridged else []
        text = _render_to_string([*truncated_blocks, *footer], max_rows, width, colour)
        if text.count("\n") < MAX_LINES * MAX_WIDTH / width:
            break
    return text


def _iter_truncations(blocks: list[Block]) -> Iterator[tuple[list[Block], int, bool]]:
    """Yield ever shorter forms as (blocks, maximum table rows, whether anything is omitted).

    Table rows are dropped first, then long names are abbreviated, and findings are dropped last.
    """
    max_table_length = max(
        (len(block.rows) for block in blocks if isinstance(block, TextTable) and not block.is_always_complete),
        default=0,
    )
    for max_rows in dict.fromkeys(min(limit, max_table_length) for limit in _ROW_LIMITS):
        yield blocks, max_rows, max_rows < max_table_length
    if (abbreviated := _abbreviate_names(blocks)) != blocks:
        yield abbreviated, max_rows, True
    for max_findings in _FINDING_LIMITS:
        with_fewer_findings = [
            replace(b, items=b.items[:max_findings]) if isinstance(b, Bullets) and b.is_ranked else b
            for b in abbreviated
        ]
        if with_fewer_findings != abbreviated:
            yield with_fewer_findings, max_rows, True


def _abbreviate_names(blocks: list[Block]) -> list[Block]:
    """Replace the middle of each long name with an ellipsis, unless two names would become identical."""
    names_by_abbreviation: dict[str, set[str]] = {}

    def collect_long_names(text: str) -> str:
        for name in _LONG_NAME_PATTERN.findall(text):
            names_by_abbreviation.setdefault(f"{name[:12]}…{name[-12:]}", set()).add(name)
        return text

    for block in blocks:
        transform_block_text(block, collect_long_names, include_names=True)
    abbreviation_by_name = {
        full_names.pop(): abbreviation
        for abbreviation, full_names in names_by_abbreviation.items()
        if len(full_names) == 1
    }
    abbreviate = partial(replace_outside_code, _LONG_NAME_PATTERN, lambda name: abbreviation_by_name.get(name, name))
    return (
        [transform_block_text(block, abbreviate, include_names=True) for block in blocks]
        if abbreviation_by_name
        else blocks
    )


def _render_to_string(blocks: Sequence[Block], max_rows: int, width: int, colour: bool) -> str:
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=width,
        force_terminal=colour,
        force_jupyter=False,
        color_system="standard" if colour else None,
    )
    for block, next_block in zip(blocks, [*blocks[1:], None]):
        if renderables := list(_render_block(block, max_rows, width)):
            console.print(Group(*renderables), crop=False)
            if not (isinstance(block, Heading) or (isinstance(next_block, Paragraph) and next_block.style == "code")):
                console.print()
    return "\n".join(line.rstrip() for line in buffer.getvalue().split("\n")).rstrip()
