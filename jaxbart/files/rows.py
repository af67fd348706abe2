"""What the readers of every format are asked for, and what they give."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

LARGEST_ROW = 2**27  # Characters.

InputFormat = Literal["text", "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow"]
Row = tuple[str, Any]  # Its location, and its fields or the JaxbartError of a bad row.


class Field(NamedTuple):
    """A column or key to read from each row. Dots reach inside objects: `translation.en`."""

    name: str
    flag: str = "--field"  # The flag that chooses it, for messages.
    is_text: bool = True  # Otherwise any JSON value will do.
    is_given: bool = False  # The user named it, and so expects the file to have fields.
    is_whole_row: bool = False  # Its value is the row, and its name only finds a table's header.

    @property
    def class_name_key(self) -> str:
        """The column that often names a numbered class: `label_text` beside `label`."""
        return f"{self.name}_text"


def field_or_default(
    given: str | None, default: str, flag: str = "--field", *, is_text: bool = True
) -> Field:
    """The field that the user named with `flag`, if any, and otherwise the `default` one."""
    return Field(given or default, flag, is_text, is_given=bool(given))


def find_key(keys: Iterable[str], name: str) -> str | None:
    """The key that equals `name`, or else one that differs only in case and surrounding spaces."""
    matches = [key for key in keys if key.strip().casefold() == name.casefold()]
    return name if name in matches else next(iter(matches), None)


def look_up(row: Any, name: str) -> Any:
    """The value of a field, or KeyError. A key with a dot in it wins over a path."""
    if isinstance(row, dict) and (key := find_key(row, name)) is not None:
        return row[key]
    if isinstance(row, list) and name.isdecimal() and int(name) < len(row):
        return row[int(name)]
    outer, dot, inner = name.partition(".")
    if not dot:
        raise KeyError(name)
    return look_up(look_up(row, outer), inner)


def field_names(row: dict[str, Any]) -> list[str]:
    """The fields that a user could choose, with dotted names for those one level down."""
    names: list[str] = []
    for key, value in row.items():
        names += [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
    return names
