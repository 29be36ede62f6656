"""Notices printed on standard error."""

import shutil
import sys

from collinea.report.wrapping import wrap_prose
from collinea.text import escape_control_characters


def print_notice(text: str) -> None:
    width = min(100, shutil.get_terminal_size().columns) if sys.stderr.isatty() else 10**6
    wrapped = "\n".join(wrap_prose(escape_control_characters(text), width))
    print(wrapped, file=sys.stderr, flush=True)


def print_compilation_notice(can_cache: bool) -> None:
    if can_cache:
        print_notice("Compiling the numerical kernels. This takes some seconds, and happens only once.")
    else:
        print_notice(
            "Compiling the numerical kernels. This takes some seconds in every run, because they cannot be cached. "
            "Set NUMBA_CACHE_DIR to a writable directory."
        )
