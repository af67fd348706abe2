"""One setting of a recipe: its declaration, and the check of a value against its type."""

from collections.abc import Sequence
from dataclasses import Field, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jaxbart.errors import is_integer, is_list_of, is_number, require, require_choice

_MOST = 2**31 - 1


def group(title: str, *, decides_result: bool = True) -> Any:
    """A function that declares settings, which `--help` shows under `title`."""

    def setting(default: Any, help: str, lowest: float = 0, highest: float = _MOST) -> Any:
        facts = {
            "help": help,
            "group": title,
            "range": (lowest, highest),
            "decides": decides_result,
        }
        if isinstance(default, dict):
            return field(default_factory=dict, metadata=facts)
        return field(default=default, metadata=facts)

    return setting


def plain_type(kind: Any) -> Any:
    """`X` for `X | None`."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def checked(setting: Field[Any], value: Any) -> Any:
    """The value as a recipe holds it: paths as text, and lists as tuples."""
    name, kind = setting.name, plain_type(setting.type)
    if value is None and NoneType in get_args(setting.type):
        return None
    value = str(value) if isinstance(value, Path) else value
    if get_origin(kind) is Sequence:
        value = (value,) if isinstance(value, str) else value
        holds = is_list_of(value, lambda x: isinstance(x, str | Path))
        require(holds, name, value, "a name or a list of names")
        return tuple(map(str, value))
    if get_origin(kind) is Literal:
        require_choice(name, value, get_args(kind))
    elif kind in (int, float):
        lowest, highest = setting.metadata["range"]
        holds = (is_integer if kind is int else is_number)(value) and lowest <= value <= highest
        expected = f"a {'whole ' * (kind is int)}number from {lowest} to {highest:,}"
        require(holds, name, value, expected)
    else:
        expected = {str: "text", bool: "true or false"}.get(kind, "a table")
        require(isinstance(value, get_origin(kind) or kind), name, value, expected)
    return value
