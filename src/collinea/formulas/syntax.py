"""The parser shared by formulas and arithmetic expressions. It builds a syntax tree, and never calls `eval`."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from collinea.errors import InputError

_IDENTIFIER_PATTERN = r"[^\W\d][\w.]*"
_TOKEN_PATTERN = (
    r"\s*(?:`(?P<quoted>(?:[^`]|``)*)`|(?P<known>{known})(?![\w.])|(?P<call>{word})\s*\(|(?P<name>{word})"
    r"|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<sign>\*\*|%in%|\S))"
)
_OPERATOR_ALIASES = {"**": "^", "−": "-", "·": "*"}
_PRECEDENCE_LEVELS = (("+", "-"), ("*", "/"), ("%in%",), (":",))
"""From the loosest binding to the tightest. A leading sign binds tighter still, and a power tightest."""
_MAX_NESTING_DEPTH = 40
INSTRUMENTS_UNSUPPORTED = "If this is an instrumental-variable formula: instruments are not supported."


@dataclass(frozen=True)
class Node:
    """A syntax tree node. A chain is a sequence of operands joined by operators of equal precedence."""

    kind: Literal["name", "number", "dot", "call", "brackets", "sign", "power", "chain"]
    text: str = ""
    """The name, the number, the function or the sign."""
    children: tuple[Node, ...] = ()
    operators: tuple[str, ...] = ()
    """For a chain, the operators between its children."""

    def iter_nodes(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.iter_nodes()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node.text for node in self.iter_nodes() if node.kind == "name"))

    @property
    def unwrapped(self) -> Node:
        """The node without any enclosing parentheses."""
        return self.children[0].unwrapped if self.kind == "brackets" else self

    def rename_columns(self, resolve_name: Callable[[str], str]) -> Node:
        if self.kind == "name":
            return replace(self, text=resolve_name(self.text))
        return replace(self, children=tuple(child.rename_columns(resolve_name) for child in self.children))

    def to_text(self, quote: Callable[[str], str] = str) -> str:
        """Format the tree with all its parentheses and uniform spacing. `quote` formats each column name."""
        child_texts = [child.to_text(quote) for child in self.children]
        match self.kind:
            case "name":
                return quote(self.text)
            case "call" | "brackets":
                return f"{self.text}({', '.join(child_texts)})"
            case "power":
                return "^".join(child_texts)
            case "chain":
                separators = (sign if sign == ":" else f" {sign} " for sign in self.operators)
                return child_texts[0] + "".join(
                    separator + child_text for separator, child_text in zip(separators, child_texts[1:])
                )
        return self.text + "".join(child_texts)


def quote_name(name: str) -> str:
    """Return `name` as a formula spells it. A backtick inside a quoted name is doubled."""
    return name if re.fullmatch(_IDENTIFIER_PATTERN, name) else f"`{name.replace('`', '``')}`"


def _read_token(match: re.Match[str]) -> tuple[str, str]:
    """Return the token's kind and text."""
    kind, text = match.lastgroup or "", match[match.lastindex or 0]
    return kind, text.replace("``", "`") if kind == "quoted" else text


class _Parser:
    """A recursive-descent parser. `_tokens` is a stack with the next token last."""

    def __init__(self, text: str, known_names: Iterable[str], example: str) -> None:
        self._text, self._example, self._depth = text, example, 0
        # Names such as `type[prof]` and `floor area` need no backticks, unless they could be a number or an operator.
        folded_text = text.casefold()
        unquoted_names = [
            name
            for name in known_names
            if name.casefold() in folded_text
            and quote_name(name) != name
            and re.search(r"[^\W\deE]|[eE](?![-+]?\d)", name)
        ]
        names_pattern = "|".join(map(re.escape, sorted(unquoted_names, key=len, reverse=True))) or "(?!)"
        matches = re.finditer(
            _TOKEN_PATTERN.replace("{known}", f"(?i:{names_pattern})").replace("{word}", _IDENTIFIER_PATTERN),
            text.rstrip(),
        )
        self._tokens = [("end", ""), *reversed([_read_token(match) for match in matches])]
        # fixest, lfe and linearmodels mark instruments with a second `~`, and three-part ivreg with a second `|`.
        self._may_have_instruments = any(self._tokens.count(("sign", separator)) > 1 for separator in "~|")

    def accept_operator(self, *operators: str) -> str | None:
        """Consume and return the next token if it is one of `operators`, and otherwise return None."""
        kind, text = self._tokens[-1]
        if kind != "sign" or (operator := _OPERATOR_ALIASES.get(text, text)) not in operators:
            return None
        self._tokens.pop()
        return operator

    def make_syntax_error(self) -> InputError:
        kind, text = self._tokens[-1]
        problem = "it ends too soon" if kind == "end" else f"{text!r} is out of place"
        hint = INSTRUMENTS_UNSUPPORTED if self._may_have_instruments else self._example
        return InputError(f"Cannot read {self._text[:200]!r}: {problem}. {hint}")

    def require_end(self) -> None:
        if len(self._tokens) > 1:
            raise self.make_syntax_error()

    def parse_chain(self, level: int = 0) -> Node:
        """Parse operands joined by the operators of `_PRECEDENCE_LEVELS[level]`."""
        if level == len(_PRECEDENCE_LEVELS):
            return self._parse_unary()
        operands, operators = [self.parse_chain(level + 1)], []
        while operator := self.accept_operator(*_PRECEDENCE_LEVELS[level]):
            operators.append(operator)
            operands.append(self.parse_chain(level + 1))
        return Node("chain", "", tuple(operands), tuple(operators)) if operators else operands[0]

    def _parse_unary(self) -> Node:
        self._depth += 1
        if self._depth > _MAX_NESTING_DEPTH:
            raise InputError(f"Cannot read {self._text[:200]!r}: it nests more than {_MAX_NESTING_DEPTH} deep.")
        if sign := self.accept_operator("+", "-"):
            node = Node("sign", sign, (self._parse_unary(),))
        else:
            node = self._parse_atom()
            node = Node("power", "", (node, self._parse_unary())) if self.accept_operator("^") else node
        self._depth -= 1
        return node

    def _parse_atom(self) -> Node:
        if self.accept_operator("."):
            return Node("dot", ".")
        if self.accept_operator("("):
            return self._parse_arguments(Node("brackets"))
        if self._tokens[-1][0] in ("sign", "end"):
            raise self.make_syntax_error()
        kind, text = self._tokens.pop()
        if kind == "call":
            return self._parse_arguments(Node("call", text.removeprefix("np.")))
        if kind == "number":
            return Node("number", text.lstrip("0") or "0" if text.isdecimal() else repr(min(float(text), 1e308)))
        return Node("name", text)

    def _parse_arguments(self, node: Node) -> Node:
        arguments = [self.parse_chain()]
        if node.text == "lag" and self.accept_operator(","):
            if self._tokens[-1][1] == "k" and self._tokens[-2][1] == "=":
                del self._tokens[-2:]
            arguments.append(self._parse_atom())
        if not self.accept_operator(")"):
            raise self.make_syntax_error()
        return replace(node, children=tuple(arguments))


def parse_expression(text: str, known_names: Iterable[str] = ()) -> Node:
    parser = _Parser(text, known_names, "Arithmetic on columns looks like 'a + 2*b'.")
    tree = parser.parse_chain()
    parser.require_end()
    return tree


def parse_formula(text: str, known_names: Iterable[str]) -> tuple[Node | None, Node, Node | None]:
    """Return the trees left of `~`, right of `~`, and after `|`. The first and the last may be None."""
    parser = _Parser(
        text, known_names, "A formula looks like 'y ~ a + b*c + log(d) + e^2', with `backticks` for odd names."
    )
    left = None
    if not parser.accept_operator("~"):
        left = parser.parse_chain()
        if not parser.accept_operator("~"):
            raise parser.make_syntax_error()
    right = parser.parse_chain()
    absorbed = parser.parse_chain() if parser.accept_operator("|") else None
    parser.require_end()
    return left, right, absorbed
