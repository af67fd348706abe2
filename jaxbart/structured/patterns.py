"""A regular expression of Python's, in the syntax that outlines-core compiles.

It is parsed by `re` itself and written out again, so that what `re` would not match is never
written, and so that its characters can be escaped for a JSON string.
"""

import json
import re
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import regex

from jaxbart.errors import JaxbartError, require

LONGEST_PATTERN = 10_000
_UNESCAPED = r'[^"\\\x00-\x1f]'  # What a JSON string may hold as it is.
_ESCAPED = '"\\\n\r\t'
JSON_CHARACTER = rf'(?:{_UNESCAPED}|\\["\\nrt])'
# For each class, what it writes, which is ASCII, and all that Unicode counts in it.
_CLASSES = {
    "DIGIT": ("0-9", r"\p{Nd}"),
    "WORD": ("0-9A-Za-z_", r"\p{L}\p{N}_"),
    "SPACE": (r" \t\n\r", r"\s\x1c-\x1f"),
}
_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "AT": "an anchor other than ^ at the start or $ at the end",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a condition",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


class Translated(NamedTuple):
    expression: str
    shortest: int  # In characters.
    longest: int
    anchors: set[str]  # Of "^" and "$".


def translate(pattern: Any, name: str, *, in_json: bool = False) -> Translated:
    """With `in_json`, it matches the inside of a JSON string whose value the pattern matches."""
    flags = pattern.flags if isinstance(pattern, re.Pattern) else 0
    text = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
    is_text = isinstance(text, str) and len(text) <= LONGEST_PATTERN
    require(is_text, name, pattern, f"a regular expression of up to {LONGEST_PATTERN:,} characters")
    try:
        parsed, writer = _parser.parse(text, flags), _Writer(name, in_json)
        expression = writer.sequence(parsed, _Place(parsed.state.flags, True, True))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        if isinstance(error, JaxbartError):
            raise
        raise JaxbartError(f"{name} is no regular expression ({error}); correct it.") from None
    shortest, longest = parsed.getwidth()
    return Translated(expression, shortest, longest, writer.anchors)


def literal(text: str) -> str:
    return "".join(x if x.isascii() and x.isalnum() else rf"\U{ord(x):08x}" for x in text)


def any_of(expressions: Iterable[str]) -> str:
    return f"(?:{'|'.join(expressions)})"


def repeated(expression: str, least: int, most: int | None) -> str:
    return f"(?:{expression}){{{least},{'' if most is None else most}}}"


class _Place(NamedTuple):
    flags: int
    is_first: bool
    is_last: bool


class _Writer:
    def __init__(self, name: str, in_json: bool) -> None:
        self._name, self._in_json, self.anchors = name, in_json, set[str]()

    def sequence(self, nodes: Any, place: _Place) -> str:
        pieces = []
        for index, (kind, value) in enumerate(nodes):
            is_first, is_last = index == 0, index == len(nodes) - 1
            own = _Place(place.flags, place.is_first and is_first, place.is_last and is_last)
            pieces.append(self._node(kind.name, value, own))
        return "".join(pieces)

    def _node(self, kind: str, value: Any, place: _Place) -> str:
        match kind:
            case "LITERAL" | "NOT_LITERAL":
                return self._one_of(f"[{'^' * (kind != 'LITERAL')}{literal(chr(value))}]", place)
            case "ANY":
                return self._one_of(r"[\s\S]" if place.flags & re.DOTALL else r"[^\n]", place)
            case "IN":
                is_negated = value[0][0].name == "NEGATE"
                members = (_member(kind.name, x, is_negated) for kind, x in value[is_negated:])
                return self._one_of(f"[{'^' * is_negated}{''.join(members)}]", place)
            case "BRANCH":
                return any_of([self.sequence(branch, place) for branch in value[1]])
            case "SUBPATTERN":
                _, added, removed, nodes = value
                return self.sequence(nodes, place._replace(flags=(place.flags | added) & ~removed))
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, nodes = value
                inner = self.sequence(nodes, _Place(place.flags, False, False))
                return repeated(inner, least, None if most == _parser.MAXREPEAT else most)
            case "AT" if place.is_first and value.name.startswith("AT_BEGINNING"):
                self.anchors.add("^")
                return ""
            case "AT" if place.is_last and value.name.startswith("AT_END"):
                self.anchors.add("$")
                return ""
        raise JaxbartError(
            f"{self._name} has {_UNSUPPORTED.get(kind, kind)}, which the search cannot enforce; "
            "write it with classes, groups, alternatives and repeats."
        )

    def _one_of(self, characters: str, place: _Place) -> str:
        """A class of characters, in a syntax that the `regex` package reads too."""
        case = "i" if place.flags & re.IGNORECASE else ""
        if not self._in_json:
            return f"(?{case}:{characters})"
        escaped = (x for x in _ESCAPED if regex.match(f"(?V1){characters}", x))
        escapes = (literal(json.dumps(character)[1:-1]) for character in escaped)
        return any_of([f"(?{case}:[{characters}&&{_UNESCAPED}])", *escapes])


def _member(kind: str, value: Any, is_negated: bool) -> str:
    if kind == "LITERAL":
        return literal(chr(value))
    if kind == "RANGE":
        return "-".join(literal(chr(end)) for end in value)
    is_opposite = "_NOT_" in value.name
    written, counted = _CLASSES[value.name.rpartition("_")[2]]
    members = counted if is_negated != is_opposite else written
    return f"[^{members}]" if is_opposite else members
