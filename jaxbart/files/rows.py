"""What the readers of every format are asked for, and what they give."""

from typing import Any, NamedTuple

LARGEST_ROW = 2**27  # Characters.

Row = tuple[str, Any]  # Where it is; and its fields, or a JaxbartError that says why it has none.


class Field(NamedTuple):
    name: str
    flag: str = "--field"  # The flag that chooses it, for messages.
    is_text: bool = True  # Otherwise any JSON value will do.
