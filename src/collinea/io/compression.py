"""Detection and decompression of gzip, bzip2 and xz files."""

import bz2
import gzip
import io
import lzma
import re
from pathlib import Path
from typing import Any

_COMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\0": lzma}
_SIGNATURE_SIZE = 512
_PRINTABLE_MAGIC = re.compile(rb"PAR1|\$FL[23]|BZh(?![1-9]1AY&SY)")
"""Magic numbers that can also start a column name. Their formats have a control byte within `_SIGNATURE_SIZE`."""
_SEPARATOR = re.compile(rb"[,;|\t\r\n]")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def read_signature(source: Path | bytes) -> bytes:
    """Return the first bytes, which identify the format. Empty for delimited text that starts like a magic number."""
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        signature = file.read(_SIGNATURE_SIZE)
    is_delimited_text = _SEPARATOR.search(signature) and not _CONTROL_BYTE.search(signature)
    return b"" if is_delimited_text and _PRINTABLE_MAGIC.match(signature) else signature


def _detect_compressor(source: Path | bytes) -> Any:
    signature = read_signature(source)
    return next((module for magic, module in _COMPRESSORS.items() if signature.startswith(magic)), None)


def open_decompressed(source: Path | bytes) -> Any:
    """Open `source` as a binary file, decompressing it if necessary."""
    if compressor := _detect_compressor(source):
        return compressor.open(source if isinstance(source, Path) else io.BytesIO(source))
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def measure_decompressed_size(path: Path, max_bytes: int) -> int:
    """Return the decompressed size in bytes, reading no more than `max_bytes + 1`.

    The data must be read because no compression ratio can be assumed, and gzip's 32-bit size field overflows.
    """
    if not _detect_compressor(path):
        return path.stat().st_size
    with open_decompressed(path) as file:
        return int(file.seek(max_bytes + 1))
