"""Matching of labels that denote the same level, shared by factors, groups, absorbed effects and prediction."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from datetime import UTC
from decimal import Decimal

import numpy as np

from collinea.scalars import format_level, parse_timestamp, round_to_float32

MAX_RESPELLED_LABELS = 100_000
"""A column with more distinct labels holds identifiers, which are compared exactly."""
_MIN_MIXED_CASE_LABELS, _MIN_MIXED_CASE_FRACTION = 10, 1 / 3
"""A column with at least this many labels such as `aZx9`, and this fraction of them, holds case-sensitive codes."""
_WORD_WITHOUT_VOWELS = re.compile(r"(?i)\b[b-df-hj-np-tv-xz]{4,}\b")
_UTC_OFFSET = re.compile(r":\d\d(?:\.\d+)?[-+]\d\d:\d\d")
_PADDED_NUMBER = re.compile(r"(?m)^[-+]?(0\d|\d*\.\d*0$)")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def compute_spelling_key(label: str) -> str:
    """Return the text that all possible spellings of `label` have in common."""
    return _strip_formatting(label).casefold()


def _strip_formatting(label: str) -> str:
    """Remove what never distinguishes two levels: letter width, repeated spaces, a final full stop, the time zone."""
    if label[4:5] == "-" and (timestamp := parse_timestamp(label)):
        return format_level(timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp)
    return " ".join(unicodedata.normalize("NFKC", label).split()).removesuffix(".") or label


def _has_regular_case(label: str) -> bool:
    return label in (label.lower(), label.upper(), label.title(), label.capitalize())


def _has_case_sensitive_codes(labels: Collection[str]) -> bool:
    mixed_case_count = sum(not _has_regular_case(label) for label in labels)
    return mixed_case_count >= max(_MIN_MIXED_CASE_LABELS, _MIN_MIXED_CASE_FRACTION * len(labels))


def _are_same_level(labels: Iterable[str], is_case_sensitive: bool) -> bool:
    """Return whether `labels`, which have one spelling key, denote one level.

    Case is ignored only in words, such as `female` and `NO`. It distinguishes the grades `A` and `a`, the symbols
    `Co` and `CO`, the genotypes `AaBb` and `aabb`, and codes such as `bdfg` and `Bdfg`.
    """
    forms = set(map(_strip_formatting, labels))
    if len(forms) == 1:
        return True
    has_symbols = any(len(form) == 2 and form != "No" and form.istitle() and form.upper() in forms for form in forms)
    if is_case_sensitive or has_symbols:
        return False
    return all(
        len(set(filter(str.isalpha, form.casefold()))) > 1
        and _has_regular_case(form)
        and not _WORD_WITHOUT_VOWELS.fullmatch(form)
        for form in forms
    )


def _group_by_key[Key: Hashable](labels: Iterable[str], compute_key: Callable[[str], Key]) -> dict[Key, list[str]]:
    groups: defaultdict[Key, list[str]] = defaultdict(list)
    for label in labels:
        groups[compute_key(label)].append(label)
    return groups


def find_similar_labels(labels: Collection[str]) -> list[list[str]]:
    """Return the sets of two or more `labels` that share a spelling key, each sorted."""
    if len(labels) > MAX_RESPELLED_LABELS:
        return []
    # One pass over the joined text discards most labels far faster than their keys could be computed.
    joined_text = unicodedata.normalize("NFKC", "\0".join(labels)).casefold()
    coarse_keys = "".join(joined_text.replace(".", "").split()).split("\0")
    if len(set(coarse_keys)) == len(coarse_keys) and ":" not in joined_text:
        return []
    key_counts = Counter(coarse_keys)
    # Timestamps can denote one instant without looking alike.
    candidates = [label for label, key in zip(labels, coarse_keys) if key_counts[key] > 1 or key[4:5] == "-"]
    return [group for group in _group_by_key(sorted(candidates), compute_spelling_key).values() if len(group) > 1]


def find_equal_numbers(labels: Collection[str]) -> list[list[str]]:
    """Return the sets of `labels` that write one number in different ways, such as "0.5" and "0.50"."""
    if not _PADDED_NUMBER.search("\n".join(labels)):
        return []
    groups = _group_by_key(sorted(labels), _parse_number)
    return [group for number, group in groups.items() if number is not None and len(group) > 1]


def find_spelling_variants(label_counts: Mapping[str, float]) -> dict[str, str]:
    """Map each label that is a less frequent spelling of a level to that level's most frequent spelling."""
    if not (similar_sets := find_similar_labels(label_counts)):
        return {}
    is_case_sensitive = _has_case_sensitive_codes(label_counts)
    variants: dict[str, str] = {}
    for labels in similar_sets:
        if _are_same_level(labels, is_case_sensitive):
            usual_label = max(labels, key=label_counts.__getitem__)
            variants |= {label: usual_label for label in labels if label != usual_label}
    return variants


def match_levels(labels: Iterable[str], levels: Sequence[str], compare_numbers: bool = False) -> dict[str, int]:
    """Return the index in `levels` of each of `labels` that denotes exactly one of them.

    The result for one label never depends on the other labels.

    Args:
        labels: Distinct labels to look up.
        levels: The levels that were seen in training.
        compare_numbers: Whether either side was stored as numbers, so that "0.50" is 0.5 and "007" is 7.
    """
    level_indices = {level: index for index, level in enumerate(levels)}
    requested_labels = list(labels)
    matches = {label: level_indices[label] for label in requested_labels if label in level_indices}

    def match_by_key(compute_key: Callable[[str], Hashable], is_match: Callable[[str, str], bool]) -> None:
        keys = {label: compute_key(label) for label in requested_labels if label not in matches}
        keys = {label: key for label, key in keys.items() if key is not None}
        levels_by_key = _group_by_key(levels, compute_key) if keys else {}
        for label, key in keys.items():
            if len(candidates := levels_by_key.get(key, [])) == 1 and is_match(label, candidates[0]):
                matches[label] = level_indices[candidates[0]]

    if len(matches) < len(requested_labels):
        is_case_sensitive = len(levels) > MAX_RESPELLED_LABELS or _has_case_sensitive_codes(levels)
        match_by_key(compute_spelling_key, lambda *pair: _are_same_level(pair, is_case_sensitive))
        match_by_key(_parse_wall_clock_time, _has_one_utc_offset)
        if compare_numbers:
            match_by_key(_parse_number, lambda *_: True)
    return matches


def _parse_wall_clock_time(label: str) -> Hashable:
    timestamp = parse_timestamp(label)
    return timestamp and timestamp.replace(tzinfo=None)


def _has_one_utc_offset(first: str, second: str) -> bool:
    """Return whether exactly one label has a UTC offset. Such a pair can be compared only by wall-clock time."""
    return bool(_UTC_OFFSET.search(first)) != bool(_UTC_OFFSET.search(second))


def _parse_number(label: str) -> Decimal | None:
    """Return the number in `label`. A float32 that was widened to float64 gives the number that it was stored for."""
    if not _NUMBER.fullmatch(label):
        return None
    value = float(label)
    is_widened_float32 = not value.is_integer() and round_to_float32(value) == value
    return Decimal(str(np.float32(value)) if is_widened_float32 else label)
