"""Text for the ledger, with routine entries merged."""

from collections.abc import Sequence

from collinea.ledger import LedgerEntry
from collinea.report.blocks import (
    MAX_LIST_ITEMS,
    MAX_TABLE_ROWS,
    Abridged,
    Block,
    Bullets,
    Collapsible,
    Paragraph,
    build_section,
)
from collinea.text import format_count, format_integer_ranges, format_list

_MAX_UNMERGED_ENTRIES, _MAX_INLINE_ITEMS = 2, 6
_ACTION_LABELS = {"dropped rows": "dropped", "imputed": "filled in"} | {
    action: action for action in ("set aside", "recoded", "constant", "held out")
}
_MERGED_ACTION_LABELS = {"set aside": "set aside", "recoded": "recoded", "constant": "constant, and given no slope"}


def summarize_ledger(ledger: Sequence[LedgerEntry]) -> list[str]:
    """Return the ledger as lines, omitting the urgent entries that are printed before the result.

    Column entries with the same action and urgency merge into one line if there are more than two, or more than one if
    they are routine.
    """
    entries_by_key: dict[object, list[LedgerEntry]] = {}
    for index, entry in enumerate(ledger):
        if entry.urgency != "first":
            is_mergeable = entry.columns and entry.action in _MERGED_ACTION_LABELS
            entries_by_key.setdefault((entry.action, entry.urgency) if is_mergeable else index, []).append(entry)
    lines: list[str] = []
    for entries in entries_by_key.values():
        columns = list(dict.fromkeys(name for entry in entries for name in entry.columns))
        if len(entries) <= (1 if entries[0].urgency == "routine" else _MAX_UNMERGED_ENTRIES):
            lines += map(str, entries)
        elif entries[0].urgency == "routine":
            lines.append(f"{format_list(columns, 3)} are factors, each against its most frequent level.")
        else:
            lines.append(
                f"{format_count(len(columns), 'column is', 'columns are')} {_MERGED_ACTION_LABELS[entries[0].action]}: "
                f"{format_list(columns)}."
            )
    return lines


def build_ledger_blocks(ledger: Sequence[LedgerEntry]) -> list[Block]:
    """Build the section of non-urgent ledger entries, with an abridged form if merging makes it shorter."""
    all_lines = [str(entry) for entry in ledger if entry.urgency != "first"][:MAX_TABLE_ROWS]
    summary_lines = summarize_ledger(ledger)
    full_section = build_section("Rows and columns", Bullets(all_lines))
    return (
        full_section
        if len(summary_lines) >= len(all_lines)
        else [Abridged(full_section, build_section("Rows and columns", Bullets(summary_lines)))]
    )


def build_full_ledger_lists(ledger: Sequence[LedgerEntry]) -> list[Block]:
    """Build a collapsible list of all rows or columns for each entry whose text names only the first few."""
    blocks: list[Block] = []
    for entry in ledger:
        lists_rows = bool(entry.rows)
        if len(entry.rows or entry.columns) <= _MAX_INLINE_ITEMS:
            continue
        list_text = (
            format_integer_ranges(entry.rows[:MAX_LIST_ITEMS])
            if lists_rows
            else format_list(entry.columns, MAX_LIST_ITEMS)
        )
        total_count = entry.count if lists_rows else len(entry.columns)
        shown_count = min(len(entry.rows or entry.columns), MAX_LIST_ITEMS)
        action_label = _ACTION_LABELS.get(entry.action, "noted")
        title = (
            f"{'All' if shown_count == total_count else f'The first {shown_count:,} of the'} "
            f"{format_count(total_count, 'row' if lists_rows else 'column')} that were {action_label}"
        )
        blocks.append(Collapsible(title, [Paragraph(str(entry), "aside"), Paragraph(list_text, "aside")]))
    return blocks
