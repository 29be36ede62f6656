"""Matching cells against the entries of the option `na_values`."""

from collections.abc import Iterable, Mapping, Sequence

import polars as pl

from collinea.options import expand_missing_code


def match_missing_codes(
    codes: Iterable[str], numbers: pl.Series | None, texts: Sequence[pl.Series]
) -> dict[str, pl.Series]:
    """Return, for each of `codes`, a mask of the cells that it matches.

    Args:
        codes: Entries of `na_values`, as text.
        numbers: The cells' numeric values, or None if the cells are labels.
        texts: Spellings of the same cells, such as their text and their value labels.
    """
    is_float32 = numbers is not None and numbers.dtype == pl.Float32
    matches = {}
    for code in codes:
        masks = [text == code for text in texts]
        if numbers is not None:
            values = pl.Series(list(expand_missing_code(code, is_float32)), dtype=pl.Float64)
            masks.append(numbers.cast(pl.Float64).is_in(values.implode()))
        matches[code] = pl.select(pl.any_horizontal(masks).fill_null(False)).to_series()
    return matches


def mask_matches(values: pl.Series, matches: Mapping[str, pl.Series]) -> pl.Series:
    """Return `values` with null in every cell that one of the masks in `matches` selects."""
    for mask in matches.values():
        values = values.set(mask, None)
    return values


def count_matches(matches: Mapping[str, pl.Series], multiplicities: pl.Series | None = None) -> dict[str, int]:
    """Return the number of cells that each code matched, where each mask element stands for `multiplicities` cells."""
    return {
        code: int(mask.sum() if multiplicities is None else multiplicities.filter(mask).sum())
        for code, mask in matches.items()
        if mask.any()
    }
