"""Line wrapping that keeps code valid when it is pasted. A token longer than the width overflows its line."""

import re
import textwrap
from collections.abc import Callable

PYTHON_STRING = r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_PYTHON_WORD = re.compile(rf"(?:{PYTHON_STRING}|\S)+")
_SHELL_WORD = re.compile(r"""(?:\$'(?:\\.|[^'\\])*'|'[^']*'|"[^"]*"|\S)+""")
_INLINE_CODE = re.compile(
    "|".join(
        [
            rf"(?<![\w-])--[a-z][a-z-]*[ =](?!--){_SHELL_WORD.pattern}",  # --missing impute
            rf"\b\w+=(?:{PYTHON_STRING}|\[(?:{PYTHON_STRING}|[^]'\"])*\]|\{{(?:{PYTHON_STRING}|[^}}'\"])*\}})",
            r"""(?<!\w)(?:'[^'~]* ~ [^']*'|"[^"~]* ~ [^"]*")""",  # a quoted formula
            r"(?<=: )\w+\([^~]*\) ~ .*$",  # an unquoted formula that ends the text
        ]
    )
)
_PROTECTED_SPACE = "\0"


def is_shell_command(code: str) -> bool:
    return code.startswith("collinea ")


def wrap_code(code: str, width: int) -> list[str]:
    """Wrap a Python call or a shell command between tokens. Only a command is indented: Python would reject that."""
    is_shell = is_shell_command(code)
    first_token, *tokens = (_SHELL_WORD if is_shell else _PYTHON_WORD).findall(code)
    indent, continuation = ("  ", " \\") if is_shell else ("", "")
    lines, line = [], indent + first_token
    for token in tokens:
        if len(f"{line} {token}{continuation}") > width:
            lines.append(line + continuation)
            line = "   "
        line += f" {token}"
    return [*lines, line]


def has_inline_code(text: str) -> bool:
    return _INLINE_CODE.search(text) is not None


def wrap_prose(text: str, width: int) -> list[str]:
    """Break `text`, which has no control characters, at spaces outside its options, flags and formulas."""
    protected = _INLINE_CODE.sub(lambda match: match[0].replace(" ", _PROTECTED_SPACE), text)
    lines = textwrap.wrap(protected, max(width, 1), break_long_words=False, break_on_hyphens=False)
    return [line.replace(_PROTECTED_SPACE, " ") for line in lines]


def replace_outside_code(pattern: re.Pattern[str], replacement: Callable[[str], str], text: str) -> str:
    """Apply `replacement` to the matches of `pattern` that are outside inline code."""
    code_or_match = f"(?P<code>{_INLINE_CODE.pattern})|{pattern.pattern}"
    return re.sub(code_or_match, lambda match: match["code"] or replacement(match[0]), text)
