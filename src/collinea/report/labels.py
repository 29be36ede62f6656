"""Escaping and abbreviation of names for figure labels."""

import html
import re
from collections import Counter
from collections.abc import Sequence

from collinea.text import escape_control_characters

_WORD_PATTERN = re.compile(r"([A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+|.)[\W_]*", re.DOTALL)
"""A token (group 1) and the separators after it. A change of case, or to digits, starts a new token."""


def escape_label(name: str) -> str:
    """Escape `name` as HTML entities, which Plotly displays literally, so that tags and $…$ are not interpreted."""
    return html.escape(escape_control_characters(name), quote=False).replace("$", "&#36;").replace("%", "&#37;")


def abbreviate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Shorten `names` to `max_length`, eliding the tokens common to most names first. Duplicates get a number."""
    tokens_by_name = [list(_WORD_PATTERN.finditer(name)) for name in names]
    name_counts = Counter(token for tokens in tokens_by_name for token in {match[1] for match in tokens})
    abbreviations = [_abbreviate_name(tokens, name_counts, max_length) for tokens in tokens_by_name]
    abbreviation_counts = Counter(abbreviations)
    return [f"{name} ({k})" if abbreviation_counts[name] > 1 else name for k, name in enumerate(abbreviations, 1)]


def _abbreviate_name(tokens: list[re.Match[str]], name_counts: Counter[str], max_length: int) -> str:
    """Elide `tokens` until the name fits `max_length`, and cut out its middle if it still does not.

    `name_counts` holds the number of names that contain each token. Common tokens are elided first, then central ones.
    """
    parts = [token[0] for token in tokens]
    elision_order = sorted(range(len(tokens)), key=lambda i: (-name_counts[tokens[i][1]], abs(i - len(tokens) / 2)))
    text = "".join(parts)
    for i in elision_order[:-1]:
        if len(text) <= max_length:
            break
        parts[i] = "…"
        text = re.sub(r"[_ .]?…[…]*", "…", "".join(parts))
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"
