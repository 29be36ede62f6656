"""Value labels of Stata, SPSS and SAS files. The code identifies a level, and the label only names it."""

from collections import Counter
from collections.abc import Iterable

import polars as pl

from collinea.scalars import format_level
from collinea.spellings import compute_spelling_key

type ValueLabels = dict[str, str]
"""The label of each code. A code is written as `format_level` writes it."""


def assign_level_names(value_labels: ValueLabels, other_codes: Iterable[str] = ()) -> dict[str, str]:
    """Return a distinct level name for each code in `value_labels` and `other_codes`.

    The name is the label, or the code where there is no label. Names that would be equal get the code as a suffix.
    """
    names = {code: code for code in other_codes} | {code: label or code for code, label in value_labels.items()}
    key_counts = Counter(map(compute_spelling_key, names.values()))
    return {
        code: name if key_counts[compute_spelling_key(name)] == 1 else f"{name} ({code})"
        for code, name in names.items()
    }


def remove_code_suffix(level_name: str, code: str) -> str:
    """Return the label from which `assign_level_names` made `level_name`."""
    return level_name.removesuffix(f" ({code})")


def are_codes_consistent(first: ValueLabels, second: ValueLabels) -> bool:
    """Return whether a code means the same in two files, so that they can be matched by code and not by label.

    It does not if a label has moved to another code. Where a code has another label, it does only if some label is
    kept and the codes were not generated from each file's own labels, as Stata's `encode` generates them.
    """
    kept_labels = {label for code, label in second.items() if label and first.get(code) == label}
    if set(first.values()) & set(second.values()) - {""} - kept_labels:
        return False
    has_new_label = any(label and first.get(code, code) not in ("", code, label) for code, label in second.items())
    return not has_new_label or (bool(kept_labels) and not (_is_enumerated(first) and _is_enumerated(second)))


def _is_enumerated(value_labels: ValueLabels) -> bool:
    """Return whether the codes count the distinct labels in sorted order, from 0 or from 1."""
    labels = sorted({label for code, label in value_labels.items() if label != code})
    numberings = ({str(code): label for code, label in enumerate(labels, start)} for start in (0, 1))
    return any(numbering.items() <= value_labels.items() for numbering in numberings)


def merge_value_labels(declarations: Iterable[ValueLabels]) -> ValueLabels | None:
    """Return the union of several files' labels, in which the first label of a code wins; None if codes conflict."""
    merged: ValueLabels = {}
    for value_labels in declarations:
        if not are_codes_consistent(merged, value_labels):
            return None
        merged = value_labels | merged
    return merged


def replace_codes_with_labels(codes: pl.Series, value_labels: ValueLabels) -> pl.Series:
    """Return a categorical column of the level names of `codes`."""
    distinct_codes = codes.drop_nulls().unique()
    code_texts = list(map(format_level, distinct_codes))
    names = assign_level_names(value_labels, code_texts)
    labels = codes.replace_strict(distinct_codes, [names[code] for code in code_texts], return_dtype=pl.String)
    return labels.cast(pl.Categorical)
