"""Reproducible row order for polars queries. Folds are assigned by row position, which a join does not fix."""

import re
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

_UNORDERED_EXPRESSION = re.compile(r"\.(?:unique|value_counts|mode)\(")
_HASH_COUNT = 1 << 64
_ROW_GROUPS_PER_RUN = 64


def iter_reproducible_batches(query: pl.LazyFrame, batch_rows: int) -> Iterator[pl.DataFrame]:
    """Yield the rows of `query` in its own order where polars defines one, and otherwise by a hash of their values."""
    # The plan visitor is polars' interface for execution engines. `explain` omits a join's `maintain_order`.
    visitor = query._ldf.visit()
    sort_keys = _find_sort_keys(visitor)
    if not (_has_unordered_node(visitor) or _UNORDERED_EXPRESSION.search(query.explain())):
        yield from query.collect_batches(chunk_size=batch_rows)
        return
    schema = query.collect_schema()
    names = schema.names()
    # Columns go by position, because polars takes a name such as `*` for a pattern.
    columns = [pl.nth(index).alias(str(index)) for index in range(len(names))]
    hashed = query.select(*columns, hash=_hash_rows(schema))
    if sort_keys is None:
        batches = _sort_externally(hashed.collect_batches(chunk_size=batch_rows), batch_rows)
    else:  # polars holds all rows to sort them, so breaking its ties in memory costs no more
        frame = hashed.collect()
        if sort_keys and set(sort_keys) <= set(names):
            tie_group = pl.struct(str(names.index(key)) for key in dict.fromkeys(sort_keys)).rle_id()
            frame = _sort_by_hash(frame, tie_group)
        else:
            frame = _sort_by_hash(frame)
        batches = frame.iter_slices(batch_rows)
    for batch in batches:
        batch.columns = names
        yield batch


def _get_node(visitor: Any) -> Any:
    """Return the current node of the plan, or None for an opaque one such as `map_batches`."""
    try:
        return visitor.view_current_node()
    except NotImplementedError:
        return None


def _has_unordered_node(visitor: Any) -> bool:
    pending_nodes = [visitor.get_node()]
    while pending_nodes:
        visitor.set_node(pending_nodes.pop())
        if not _is_order_preserving(_get_node(visitor)):
            return True
        pending_nodes += visitor.get_inputs()
    return False


def _is_order_preserving(node: Any) -> bool:
    match type(node).__name__:
        case "Join":
            join_type, *_, maintain_order = node.options
            return join_type[0] == "AsOf" or maintain_order != "none"
        case "Distinct":
            _, _, maintain_order, _ = node.options
            return bool(maintain_order)
        case "GroupBy" | "Union":
            return bool(node.maintain_order)
        case _:
            return True


def _find_sort_keys(visitor: Any) -> list[str] | None:
    """Return the columns of the sort that decides the final order: none if it uses expressions, None if absent."""
    root, sort_keys = visitor.get_node(), None
    while _is_order_preserving(node := _get_node(visitor)) and len(inputs := visitor.get_inputs()) == 1:
        if type(node).__name__ == "Sort":
            expressions = [visitor.view_expression(key.node) for key in node.by_column]
            sort_keys = (
                [key.name for key in expressions] if all(type(key).__name__ == "Column" for key in expressions) else []
            )
            break
        visitor.set_node(inputs[0])
    visitor.set_node(root)
    return sort_keys


def _hash_rows(schema: pl.Schema) -> pl.Expr:
    """Hash labels by their text, and floats in single precision: the last bits of a parallel sum vary between runs."""
    fields = []
    for index, dtype in enumerate(schema.dtypes()):
        hashed_dtype = pl.Float32 if dtype.is_float() else pl.String if dtype == pl.Categorical else dtype
        fields += [pl.nth(index).cast(hashed_dtype).alias(str(index))] if dtype != pl.Object else []
    return pl.struct(fields).hash(seed=0)


def _sort_by_hash(frame: pl.DataFrame, *leading_keys: pl.Expr) -> pl.DataFrame:
    """Sort by the column `hash`, and drop it. Floats break ties between rows that are equal in single precision."""
    return frame.sort(*leading_keys, "hash", pl.selectors.float()).drop("hash")


def _sort_externally(batches: Iterator[pl.DataFrame], batch_rows: int) -> Iterator[pl.DataFrame]:
    """Sort by hash in bounded memory: spill sorted runs to temporary files, and read one range of hashes at a time."""
    first_batches = list(islice(batches, 2))
    if len(first_batches) < 2:
        yield from map(_sort_by_hash, first_batches)
        return
    with tempfile.TemporaryDirectory(prefix="collinea-") as directory:
        run_paths: list[Path] = []
        for batch in chain(first_batches, batches):
            run_paths.append(Path(directory, f"{len(run_paths)}.parquet"))
            row_group_size = max(batch_rows // _ROW_GROUPS_PER_RUN, 1000)
            batch.sort("hash").write_parquet(run_paths[-1], compression="lz4", row_group_size=row_group_size)
        runs = pl.scan_parquet(run_paths, glob=False)
        for index in range(len(run_paths)):
            low, high = (_HASH_COUNT * bound // len(run_paths) for bound in (index, index + 1))
            in_range = pl.col("hash").is_between(pl.lit(low, pl.UInt64), pl.lit(high - 1, pl.UInt64))
            yield from _sort_by_hash(runs.filter(in_range).collect()).iter_slices(batch_rows)
