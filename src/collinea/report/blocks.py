"""The document model. Results are converted to blocks once, then rendered for a terminal, notebook or browser."""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

MAX_TABLE_ROWS = 200
"""The maximum number of table rows in a terminal or a notebook."""
MAX_LIST_ITEMS = 20_000
"""The maximum number of names or row numbers in one list on an HTML page."""
MAX_UNSORTED_COLUMNS = 30
"""Tables list up to this many columns in design order. More are sorted by importance."""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Literal["plain", "lead", "notice", "aside", "equation", "code"] = "plain"


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]
    title: str = ""
    is_ranked: bool = False
    """Whether `items` are in decreasing importance, so that a terminal may omit the last ones."""


@dataclass(frozen=True)
class TextTable:
    """A table of formatted cells."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    """If there are too many to show and `priority` is empty, the first rows are kept."""
    align: str
    """One letter per column: "l" for left or "r" for right."""
    title: str = ""
    total_row_count: int = 0
    """The untruncated number of rows, if `rows` holds only some of them."""
    priority: Sequence[int] = ()
    """Row indices in decreasing order of importance. Empty if that is the order of `rows`."""
    is_always_complete: bool = False
    """Whether the table is exempt from truncation."""

    @staticmethod
    def from_columns(
        cells: Mapping[str, Iterable[str]], align: str, title: str = "", total_row_count: int = 0
    ) -> TextTable:
        """Build a table from a mapping of each header to its column of cells."""
        return TextTable(list(cells), list(zip(*cells.values())), align, title, total_row_count)

    def select_top_rows(self, max_rows: int) -> Sequence[Sequence[str]]:
        """Return the `max_rows` most important rows in their original order, or all rows if `is_always_complete`."""
        if self.is_always_complete:
            return self.rows
        return [self.rows[i] for i in sorted(self.priority[:max_rows])] if len(self.priority) else self.rows[:max_rows]


@dataclass(frozen=True)
class Card:
    """Related blocks that are displayed as one group."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class Collapsible:
    """Details that an HTML page hides until the reader expands them."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Abridged:
    """Content with two forms. A terminal shows `short` unless full output is requested; HTML shows `blocks`."""

    blocks: Sequence[Block]
    short: Sequence[Block] = ()


class View(NamedTuple):
    """One selectable state of a plot. `visible` has one flag per trace."""

    name: str
    visible: Sequence[bool]
    caption: str


@dataclass(frozen=True)
class Plot:
    """A Plotly figure specification as plain data."""

    name: str
    title: str
    spec: dict[str, Any]
    views: Sequence[View] = ()
    names: Sequence[str] = ()
    """The unabbreviated category names on its axes."""


@dataclass(frozen=True)
class Figure:
    """One or more plots with a shared caption."""

    plots: Sequence[Plot]
    caption: str

    @staticmethod
    def from_spec(name: str, title: str, spec: dict[str, Any], caption: str, names: Sequence[str] = ()) -> Figure:
        """Build a figure with a single plot."""
        return Figure([Plot(name, title, spec, names=names)], caption)

    @property
    def legend(self) -> dict[str, dict[str, Any]]:
        """The line or marker style by trace name. An HTML page shows this once, in place of each plot's legend."""
        legend_traces = (trace for plot in self.plots for trace in plot.spec["data"] if trace.get("showlegend"))
        return {
            html.unescape(trace["name"]): trace["marker" if trace["mode"] == "markers" else "line"]
            for trace in legend_traces
        }


Block = Heading | Paragraph | Bullets | TextTable | Card | Collapsible | Abridged | Figure


def build_section(title: str, *blocks: Block | None) -> list[Block]:
    """Return a heading followed by `blocks`, omitting None and empty bullet lists. Return [] if nothing remains."""
    content = [block for block in blocks if block is not None and not (isinstance(block, Bullets) and not block.items)]
    return [Heading(title), *content] if content else []


def resolve_abridged_blocks(blocks: Iterable[Block], full: bool) -> list[Block]:
    """Replace each `Abridged` block, recursively, by its full form if `full` and otherwise by its short form."""
    parts = (
        resolve_abridged_blocks(b.blocks if full else b.short, full) if isinstance(b, Abridged) else [b] for b in blocks
    )
    return [block for part in parts for block in part]


def transform_block_text(block: Block, transform: Callable[[str], str], include_names: bool = False) -> Block:
    """Return `block` with `transform` applied to its prose. Code is never changed.

    `include_names` extends this to equations, table cells and cards, except inside an `Abridged` block.
    """
    match block:
        case Paragraph(text, style) if style != "code" and (include_names or style != "equation"):
            return Paragraph(transform(text), style)
        case Bullets(items):
            return replace(block, items=list(map(transform, items)))
        case TextTable(rows=rows) if include_names:
            return replace(block, rows=[list(map(transform, row)) for row in rows])
        case Card(blocks) if include_names:
            return Card([transform_block_text(inner, transform, include_names) for inner in blocks])
        case Abridged(blocks, short):
            return Abridged(*([transform_block_text(inner, transform) for inner in part] for part in (blocks, short)))
    return block
