"""Read inputs from text, JSONL, JSON, CSV, TSV, Excel, Parquet and Arrow files, one at a time."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args

from jaxbart.errors import JaxbartError, require_choice
from jaxbart.files.classes import NamedClass
from jaxbart.files.columnar import columnar_rows
from jaxbart.files.formats import files_in, format_by_content, format_by_name, format_by_signature
from jaxbart.files.json_rows import json_rows
from jaxbart.files.rows import Field, InputFormat, Row, field_names, find_key, look_up
from jaxbart.files.tables import table_rows
from jaxbart.files.text import (
    STANDARD_INPUT,
    as_text,
    display_name,
    first_bytes,
    numbered_lines,
    open_bytes,
    running_lines,
    verbatim,
    whole_text,
)
from jaxbart.files.workbooks import workbook_rows


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How the user wants the files read. Without an `input_format`, each file's is detected.

    Attributes:
        input_format: how to read them, whatever their names.
        encoding: a name that Python knows, such as "cp1251". By default it is Unicode.
        lines: the files are plain text, and each line that is not blank is an input of its own.
    """

    input_format: InputFormat | None = None
    encoding: str | None = None
    lines: bool = False

    def __post_init__(self) -> None:
        if self.input_format is not None:
            require_choice("input_format", self.input_format, get_args(InputFormat))
        if self.lines and self.input_format not in (None, "text"):
            raise JaxbartError("--lines reads plain text; leave out --input-format.")

    @property
    def are_texts(self) -> bool:
        return self.lines or self.input_format == "text"


class Record(NamedTuple):
    values: Sequence[Any]  # One for each field.
    place: str  # File and line, for messages.
    id: Any = None
    fault: str | None = None
    is_line: bool = False  # One line of a longer text.

    @property
    def text(self) -> str:
        return self.values[0]

    @property
    def running_text(self) -> str:
        """The text. A line of a longer one comes with the line breaks and spaces before it."""
        return verbatim(self.text) if self.is_line else self.text


class _Line(NamedTuple):
    """A line of a longer text."""

    text: str


def read_records(
    path: str, *fields: Field, options: ReadOptions | None = None, by_line: bool = False
) -> Iterator[Record]:
    """`scan_records`, raising at the first bad row."""
    for record in scan_records(path, *fields, options=options, by_line=by_line):
        if record.fault:
            raise JaxbartError(record.fault)
        yield record


def scan_records(
    path: str, *fields: Field, options: ReadOptions | None = None, by_line: bool = False
) -> Iterator[Record]:
    """Each row of a file. A bad row comes with its `fault`, unless it hides the rows after it.

    Args:
        path: a file, a folder, or `-` for standard input.
        fields: what to take from each row; by default its `text`.
        options: the format and the encoding, if the user gave them.
        by_line: give a text file, which is one input, a line at a time and marked `is_line`.
    """
    fields, options = fields or (Field("text"),), options or ReadOptions()
    is_folder = _is_folder(path)
    for file in _files_of(path, options):
        name, count = display_name(file), 0
        for place, row in _rows(file, fields, options, by_line, display_name(path)):
            record, count = _record(place, row, fields), count + 1
            is_text = isinstance(row, str | _Line)
            is_named_text = is_folder and is_text and format_by_name(file) == "text"
            yield record._replace(id=Path(file).name) if is_named_text else record
        if count == 0:
            raise JaxbartError(f"{name} has no rows; give it some text.")


def content_digest(paths: Iterable[str], options: ReadOptions | None = None) -> str:
    """A SHA-256 of the files' text, whatever their paths and however they are saved."""
    digest, options = hashlib.sha256(), options or ReadOptions()
    for path in paths:
        for file in _files_of(path, options):
            with open_bytes(file) as raw:
                if format_by_signature(first_bytes(raw)):
                    while chunk := raw.read(1 << 20):
                        digest.update(chunk)
                    continue
                with as_text(raw, file, options.encoding) as decoded:
                    while text := decoded.read(1 << 20):
                        digest.update(text.encode())
    return digest.hexdigest()


def label_name(value: Any) -> str:
    """A label reads the same from a table's text as from JSON, and 1.0 is 1."""
    if isinstance(value, NamedClass):
        return value
    if not isinstance(value, str | int | float | None):
        raise JaxbartError(f"expected one text or number, not {_shown(value)}.")
    return re.sub(
        r"^(-?\d+)\.0$", r"\1", value.strip() if isinstance(value, str) else json.dumps(value)
    )


def _files_of(path: str, options: ReadOptions) -> list[str]:
    if not _is_folder(path):
        return [path]
    return list(map(str, files_in(Path(path), only_texts=options.are_texts)))


def _is_folder(path: str) -> bool:
    return path != STANDARD_INPUT and Path(path).is_dir()


def _rows(
    path: str, fields: Sequence[Field], options: ReadOptions, by_line: bool, source: str
) -> Iterator[Row]:
    name = display_name(path)
    format = "text" if options.lines else options.input_format
    with open_bytes(path) as raw:
        format = format or format_by_signature(first_bytes(raw)) or format_by_name(name)
        if format in ("parquet", "arrow"):
            yield from columnar_rows(raw, name, fields, format)
            return
        if format == "xlsx":
            yield from workbook_rows(raw, name, fields)
            return
        with as_text(raw, name, options.encoding, keeps_line_ends=True) as file:
            if format in (None, "text") and not (options.lines or options.input_format):
                format = format_by_content(file, name, fields)
            if format in ("csv", "tsv"):
                yield from table_rows(file, name, fields, "," if format == "csv" else "\t")
            elif format in ("json", "jsonl"):
                yield from json_rows(file, name, fields[0])
            else:
                _check_plain_text_will_do(source, fields)
                yield from _text_rows(file, name, options.lines, by_line)


def _check_plain_text_will_do(name: str, fields: Sequence[Field]) -> None:
    if len(fields) > 1:
        wanted = " and ".join(repr(field.name) for field in fields)
        raise JaxbartError(
            f"{name} is plain text; give JSONL, CSV or TSV with the fields {wanted}."
        )
    if fields[0].is_given:
        raise JaxbartError(
            f"{name} is plain text, with no field {fields[0].name!r}; leave out {fields[0].flag}, "
            "or give --input-format if it does have fields."
        )


def _text_rows(file: IO[str], name: str, lines: bool, by_line: bool) -> Iterator[Row]:
    if lines:
        yield from ((f"{name}, line {number}", x) for number, x in numbered_lines(file, name))
    elif by_line:
        yield from ((f"{name}, line {number}", _Line(x)) for number, x in running_lines(file, name))
    else:
        yield name, whole_text(file, name)


def _record(place: str, row: Any, fields: Sequence[Field]) -> Record:
    if isinstance(row, JaxbartError):
        return Record((), place, fault=str(row))
    whole = row.text if isinstance(row, _Line) else row
    named = {fields[0].name: whole} if isinstance(whole, str) else whole
    if not isinstance(named, dict):
        example = json.dumps({field.name: "..." for field in fields})
        return Record((), place, fault=f"{place} must be an object such as {example}.")
    id_key = find_key(named, "id")
    record = Record((), place, id_key and named[id_key], is_line=isinstance(row, _Line))
    try:
        return record._replace(values=[_value(place, named, field) for field in fields])
    except JaxbartError as error:
        return record._replace(fault=str(error))


def _value(place: str, row: dict[str, Any], field: Field) -> Any:
    if field.is_whole_row:
        return row
    try:
        value = look_up(row, field.name)
    except KeyError:
        raise JaxbartError(
            f"{place} has no field {field.name!r}; "
            f"choose one of {field_names(row)!s:.300} with {field.flag}."
        ) from None
    if value is None or (isinstance(value, str) and not value.strip()):
        where = f" in {field.name!r}" if len(row) > 1 else ""
        raise JaxbartError(f"{place} is empty{where}; give it some text, or remove it.")
    # This is how pandas and R write a value that is missing.
    is_missing = value == "NaN" and not field.is_text
    if is_missing or (isinstance(value, float) and not math.isfinite(value)):
        raise JaxbartError(f"{place}: {field.name!r} is {value}; fill it in, or remove the row.")
    if field.is_text and not isinstance(value, str):
        inner = field_names({field.name: value}) if isinstance(value, dict) else []
        remedy = f"; choose a part, as in {field.flag} {inner[0]}" if inner else ""
        raise JaxbartError(f"{place}: {field.name!r} must be text, not {_shown(value)}{remedy}.")
    return value if field.is_text else _with_class_name(value, row, field)


def _with_class_name(value: Any, row: dict[str, Any], field: Field) -> Any:
    key = find_key(row, field.class_name_key)
    is_bare = isinstance(value, int | str) and not isinstance(value, NamedClass)
    is_number = is_bare and re.fullmatch(r"\d{1,9}", str(value))
    if key and is_number and isinstance(row[key], str) and row[key].strip():
        return NamedClass.of(row[key].strip(), int(value))
    return value


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr, ensure_ascii=False)[:40]
