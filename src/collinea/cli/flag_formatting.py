"""Conversion of Python calls and options in advice to shell commands and flags."""

import ast
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from collinea.advice.advice import Advice
from collinea.advice.call import RUNTIME_OPTIONS, get_changed_parameters, is_option_applicable
from collinea.options import OPTION_DECLARATIONS, AllOptions
from collinea.remedies.base import Remedy, Trait
from collinea.remedies.reductions import Drop
from collinea.report.wrapping import PYTHON_STRING
from collinea.text import escape_control_characters

_OPTION_PATTERN = re.compile(
    rf"(?<![\w.-])({'|'.join([*OPTION_DECLARATIONS, 'lower', 'upper', 'original_scale'])})="
    rf"(?:({PYTHON_STRING})|True\b|(?=[\s.,;)]|$))"
)
_SENTENCE_PATTERN = re.compile(rf"(?:={PYTHON_STRING}|.)+?(?:\.\s+|$)")
_CLI_REPLACEMENTS = {"full() gives": "--full gives", "Model.check": "collinea predict"}
_FIT_FLAGS = {*AllOptions.__annotations__, "test", "std_errors", "cv", "rule"} - {*RUNTIME_OPTIONS, "executor"}


def replace_options_with_flags(text: str) -> str:
    """Rewrite `option=value` in `text` as CLI flags, except in sentences that already name a flag."""

    def format_match(match: re.Match[str]) -> str:
        name = "std_errors" if match[1] == "errors" else match[1]
        return (
            join_shell_words(_format_flag_arguments(name, ast.literal_eval(match[2])))
            if match[2]
            else _format_flag(name)
        )

    for call, command in _CLI_REPLACEMENTS.items():
        text = text.replace(call, command)
    return _SENTENCE_PATTERN.sub(
        lambda sentence: sentence[0] if "(--" in sentence[0] else _OPTION_PATTERN.sub(format_match, sentence[0]), text
    )


def convert_advice_for_cli(advice: Advice, file: str, typed_flags: Mapping[str, Any]) -> Advice:
    """Return `advice` with flags for options and a shell command for its call. `typed_flags` are as the user typed."""
    converted_texts = {
        name: tuple(map(replace_options_with_flags, getattr(advice, name)))
        for name in ("findings", "limits", "notices")
    }
    advice = replace(
        advice,
        headline=replace_options_with_flags(advice.headline),
        step=replace_options_with_flags(advice.step),
        **converted_texts,  # type: ignore[arg-type]
    )
    if advice.remedy is None:
        return advice
    flags = {"target": typed_flags["target"], **_get_remedy_flags(advice.remedy)}
    applicable_names = (
        name
        for name in typed_flags
        if name in _FIT_FLAGS and is_option_applicable(advice.remedy, name.removeprefix("std_"))
    )
    flags |= {name: typed_flags[name] for name in applicable_names} | dict(advice.option_overrides)
    arguments = [word for name, value in flags.items() for word in _format_flag_arguments(name, value)]
    path = f"./{file}" if file.startswith("-") and file != "-" else file
    return replace(advice, call=join_shell_words(["collinea", "fit", path, *arguments]))


def join_shell_words(words: Iterable[str]) -> str:
    """Join like `shlex.join`, but escape a word with control characters as $'...', to keep them from the terminal."""

    def escape_character(char: str) -> str:
        is_literal = char not in "'\\" and escape_control_characters(char) == char
        return char if is_literal else "".join(f"\\x{byte:02x}" for byte in char.encode())

    return " ".join(
        shlex.quote(word) if escape_control_characters(word) == word else f"$'{''.join(map(escape_character, word))}'"
        for word in words
    )


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _get_remedy_flags(remedy: Remedy) -> dict[str, Any]:
    if isinstance(remedy, Drop):
        return {"drop": [f"`{name}`" if "," in name or name.startswith("`") else name for name in remedy.columns]}
    parameters = get_changed_parameters(remedy)
    return parameters if Trait.HAS_VALID_P_VALUES in remedy.traits else {"method": remedy.name} | parameters


def _format_flag_arguments(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [_format_flag(name if value else f"no_{name}")]
    values = map(str, value if isinstance(value, list | tuple) else [value])
    return [
        word
        for text in values
        for word in ([f"{_format_flag(name)}={text}"] if text[:1] == "-" else [_format_flag(name), text])
    ]
