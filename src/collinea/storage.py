"""Atomic file output, and the validated, versioned JSON in which models and summaries are saved."""

import base64
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from collinea.errors import InputError
from collinea.saved_keys import translate_keys

TABLE_FORMATS = {"LaTeX": ".tex", "Markdown": ".md", "HTML": ".html", "Word": ".docx", "Excel": ".xlsx"}
_OTHER_SUFFIXES = (
    "xls xlsm ods doc odt rtf pdf pptx png jpg jpeg svg tsv parquet feather arrow dta sav sas7bdat rds "
    "rdata pkl pickle joblib npy npz h5 onnx pmml xml yaml yml toml zip gz bz2 xz"
)
_FORMATS_BY_SUFFIX = {"json": "JSON", "csv": "CSV"} | {suffix[1:]: kind for kind, suffix in TABLE_FORMATS.items()}
_FORMATS_BY_SUFFIX |= {"htm": "HTML"} | dict.fromkeys(_OTHER_SUFFIXES.split(), "")
"""The format that each file suffix implies. A suffix that is not listed is accepted for any format."""
_MAX_INDENTED_JSON_BYTES = 50_000
"""JSON of this size or more is written without indentation."""
_temporary_files: set[Path] = set()


@contextmanager
def open_atomic_writer(
    path: str | os.PathLike[str], file_format: str, sources: tuple[Path, ...] = ()
) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete. `path` must not be one of `sources`."""
    target = require_writable(path, file_format, sources)
    # A device such as /dev/stdout is written to, not replaced.
    is_special_file = target.exists() and not target.is_file()
    write_path = target if is_special_file else target.with_name(f".{secrets.token_hex(6)}.collinea")
    try:
        _temporary_files.update(() if is_special_file else [write_path])
        with write_path.open("wb") as file:
            if target.is_file():
                write_path.chmod(target.stat().st_mode)
            yield file
        if not is_special_file:
            write_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if not is_special_file:
            write_path.unlink(missing_ok=True)
            _temporary_files.discard(write_path)


def remove_temporary_files() -> None:
    """Delete unfinished output files, before the process exits without unwinding the stack."""
    for write_path in list(_temporary_files):
        write_path.unlink(missing_ok=True)


def require_writable(path: str | os.PathLike[str], file_format: str, sources: tuple[Path, ...]) -> Path:
    """Return the path to write to.

    Raises `InputError` if `path` is one of `sources`, has a suffix that contradicts `file_format`, is a directory, or
    has no parent directory.
    """
    target = Path(path).expanduser()
    if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
        raise InputError(f"{path} is an input, and is never overwritten. Choose another name for the output.")
    if (suffix_format := _FORMATS_BY_SUFFIX.get(target.suffix.lower()[1:], file_format)) != file_format:
        expected_suffix = next(
            suffix for suffix, known_format in _FORMATS_BY_SUFFIX.items() if known_format == file_format
        )
        is_table_suffix = file_format == "JSON" and suffix_format in TABLE_FORMATS
        hint = " For a table of a model's coefficients, use cl.table (collinea table)." if is_table_suffix else ""
        raise InputError(
            f"{path} would hold {file_format}, which is not what its name promises. "
            f"End the name in .{expected_suffix}.{hint}"
        )
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(
            f"Cannot write {path}: {'it is a folder' if target.is_dir() else 'its folder does not exist'}."
        )
    return target.resolve() if target.is_file() else target


def _pack_array(array: Any) -> dict[str, Any]:
    """Encode `array` as its shape and base64 of little-endian float64 values in row-major order."""
    return {"shape": array.shape, "data": base64.b64encode(np.ascontiguousarray(array, dtype="<f8").tobytes()).decode()}


def _unpack_array(_type: type, packed: Any) -> Any:
    try:
        array = np.frombuffer(base64.b64decode(packed["data"], validate=True), dtype="<f8").reshape(packed["shape"])
    except KeyError, IndexError, OverflowError:
        raise ValueError("a packed array lacks its shape or data") from None
    require_consistency((np.abs(array) < 1e300).all())
    return array.astype(np.float64)


def has_shape(array: Any, *shape: int | None) -> bool:
    """Return whether `array` has `shape`, in which None matches any length."""
    return array.ndim == len(shape) and all(expected in (None, actual) for expected, actual in zip(shape, array.shape))


def require_consistency(condition: object) -> None:
    """Raise `ValueError` unless `condition`, an invariant of a loaded file, holds."""
    if not condition:
        raise ValueError("its fields are inconsistent with each other")


@dataclass(frozen=True)
class FormatHeader:
    format: str
    version: int


def require_supported_format(header: FormatHeader, expected_format: str, latest_version: int) -> None:
    if header.format != expected_format or header.version < 1:
        raise ValueError(f"its format is {header.format!r}, version {header.version}")
    if header.version > latest_version:
        raise InputError(
            f"it has format version {header.version}, from a newer Collinea; "
            f"this one reads up to version {latest_version}. Upgrade Collinea."
        )


def save_record(record: object, path: str | os.PathLike[str], sources: tuple[Path, ...]) -> None:
    with open_atomic_writer(path, "JSON", sources) as file:
        fields = msgspec.to_builtins(record, enc_hook=_pack_array)
        content = msgspec.json.encode(translate_keys(fields, type(record), is_loading=False))
        file.write(
            (msgspec.json.format(content, indent=1) if len(content) < _MAX_INDENTED_JSON_BYTES else content) + b"\n"
        )


@contextmanager
def translate_load_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert errors from reading or decoding `path` to an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or was not saved by Collinea: {error}.") from None


def decode_record[Record](content: bytes, record_type: type[Record]) -> Record:
    fields = translate_keys(msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf")), record_type, is_loading=True)
    return msgspec.convert(fields, record_type, dec_hook=_unpack_array, str_keys=True)
