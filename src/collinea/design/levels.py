"""The levels of a factor: their order, their reference, and the ledger entries on their spellings."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from collinea.errors import InputError, build_unknown_name_error
from collinea.ledger import LedgerEntry
from collinea.spellings import find_equal_numbers, find_similar_labels, find_spelling_variants, match_levels
from collinea.text import format_count, format_list, normalize_name


def rank_levels(counts: Mapping[str, float]) -> tuple[str, ...]:
    """Return the most frequent level, which is the reference, then the others: integers by value, then text."""
    sorted_levels = sorted(counts, key=lambda level: (not level.isdecimal(), len(level) * level.isdecimal(), level))
    reference = max(sorted_levels, key=counts.__getitem__, default=None)
    return tuple(sorted(sorted_levels, key=lambda level: level != reference))


def order_levels(levels: Sequence[str], declared_order: Sequence[str]) -> tuple[str, ...]:
    """Sort `levels` by an ordered categorical's `declared_order`. Levels that it lacks keep their order, at the end."""
    indices = match_levels(levels, declared_order)
    return tuple(sorted(levels, key=lambda level: indices.get(level, len(declared_order))))


def move_reference_first(
    factor: str, levels: tuple[str, ...], reference: str | None, level_names: Mapping[str, str]
) -> tuple[str, ...]:
    """Return `levels` with the requested `reference` first. It may be a code, which `level_names` translates."""
    if reference is None:
        return levels
    candidates = [reference, level_names.get(reference, reference)]
    indices = match_levels(candidates, levels, compare_numbers=True)
    if (index := indices.get(candidates[0], indices.get(candidates[1]))) is None:
        raise build_unknown_name_error(reference, levels, f"level of {factor}")
    return (levels[index], *levels[:index], *levels[index + 1 :])


def resolve_reference_factors(factors: Collection[str], references: Mapping[str, str] | None) -> dict[str, str]:
    """Return the `reference` option keyed by the exact names of `factors`. Raise `InputError` on an unknown name."""
    names = {normalize_name(name): name for name in factors} | {name: name for name in factors}
    for name in references or ():
        if name not in names and normalize_name(name) not in names:
            raise InputError(
                f"reference names {name!r}, which is no factor with dummies in this model. Its factors are "
                f"{format_list(list(factors), 12) or 'none'}. A column of numbers becomes one with categorical= "
                "(--categorical)."
            )
    return {names.get(name) or names[normalize_name(name)]: level for name, level in (references or {}).items()}


def merge_spelling_counts(label_counts: Mapping[str, float]) -> dict[str, float]:
    """Return `label_counts` with each spelling variant added to the count of its level."""
    variants, merged_counts = find_spelling_variants(label_counts), Counter[str]()
    for label, label_count in label_counts.items():
        merged_counts[variants.get(label, label)] += label_count  # type: ignore[assignment]
    return dict(merged_counts)


def describe_spellings(
    column: str, label_counts: Mapping[str, float], unit: str = "row", variants: Mapping[str, str] | None = None
) -> list[LedgerEntry]:
    """Return ledger entries on the labels of `column` that were merged, and on similar ones that were not.

    `unit` names what `label_counts` counts. `variants` are the merges, if they were not learned from `label_counts`.
    """
    variants, entries = find_spelling_variants(label_counts) if variants is None else variants, []
    if variants:
        merges = [
            f"{label!r} as {level!r}"
            + (f" ({format_count(label_counts[label], unit)})" if label in label_counts else "")
            for label, level in variants.items()
        ]
        entries.append(LedgerEntry("recoded", f"In {column}, read {format_list(merges)}.", (column,)))
    if distinct_sets := [labels for labels in find_similar_labels(label_counts) if variants.keys().isdisjoint(labels)]:
        examples = format_list([" and ".join(map(repr, labels)) for labels in distinct_sets], 3, "and also")
        label_count = sum(map(len, distinct_sets))
        text = f"In {column}, {label_count:,} labels differ from another only in case, and are separate levels: "
        entries.append(LedgerEntry("read", f"{text}{examples}.", (column,)))
    if number_sets := find_equal_numbers(label_counts):
        examples = format_list([" and ".join(map(repr, labels)) for labels in number_sets], 3, "and also")
        text = f"In {column}, labels are compared as text, so equal numbers are separate levels: {examples}."
        entries.append(LedgerEntry("read", text, (column,), urgency="first"))
    return entries
