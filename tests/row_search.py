"""Searches serialised results for the cells and columns of the table that they were computed from."""

import base64
import io
import json
import pickle

import numpy as np


def find_cells(content, cells):
    """Return the `cells` that occur in `content` as float64 in either byte order, or as decimal text."""
    cells = cells[np.isfinite(cells)]
    stored = [
        np.frombuffer(content, byte_order + "u8", (len(content) - offset) // 8, offset).astype(np.uint64)
        for offset in range(8)
        for byte_order in "<>"
    ]
    # Ignoring the 12 lowest bits also finds most cells that were recomputed with rounding error.
    is_stored = np.isin(cells.view(np.uint64) >> 12, np.concatenate(stored) >> 12)
    return [cell for cell, found in zip(cells.tolist(), is_stored) if found or repr(cell)[:13].encode() in content]


def find_columns(arrays, columns):
    """Return the shapes of the `arrays` that hold an affine transformation of one of `columns` along some axis."""
    columns = columns[:, np.isfinite(columns).all(axis=0)]
    shapes = []
    for array in arrays:
        for axis in np.flatnonzero(np.array(array.shape) == len(columns)):
            vectors = np.moveaxis(array, axis, 0).reshape(len(columns), -1)
            with np.errstate(all="ignore"):
                correlations = _standardize_columns(vectors).T @ _standardize_columns(columns) / len(columns)
            if (np.isfinite(correlations) & (np.abs(correlations) > 1 - 1e-9)).any():
                shapes.append(array.shape)
    return shapes


def _standardize_columns(columns):
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)


def pickle_with_arrays(value):
    """Return the pickled bytes, and every numeric array in them."""
    arrays = []

    class RecordingPickler(pickle.Pickler):
        def reducer_override(self, item):
            if isinstance(item, np.ndarray) and item.dtype.kind in "fiub":
                arrays.append(item.astype(float))
            return NotImplemented

    RecordingPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue(), arrays


def read_with_arrays(path):
    """Return a saved file's bytes followed by its decoded packed arrays, and those arrays."""
    arrays = []

    def record_array(node):
        if node.keys() == {"shape", "data"}:
            arrays.append(np.frombuffer(base64.b64decode(node["data"])).reshape(node["shape"]))

    json.loads(content := path.read_bytes(), object_hook=record_array)
    return content + b"".join(array.tobytes() for array in arrays), arrays
