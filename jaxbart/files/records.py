"""Read inputs from text, JSONL, JSON, CSV and TSV files, one at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxbart.errors import JaxbartError
from jaxbart.files.rows import LARGEST_ROW, Field, Row
from jaxbart.files.tables import table_rows
from jaxbart.files.text import display_name, open_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_TEXT_SUFFIXES = (".txt", ".md")


class Record(NamedTuple):
    values: Sequence[Any]  # One for each field.
    place: str  # File and line, for messages.
    id: Any = None
    fault: str | None = None
    is_line: bool = False  # One line of a longer text.

    @property
    def text(self) -> str:
        return self.values[0]


class _Line(str):
    """A line of a text file."""


def read_records(path: str, *fields: Field, by_line: bool = False) -> Iterator[Record]:
    """`scan_records`, raising at the first bad row."""
    for record in scan_records(path, *fields, by_line=by_line):
        if record.fault:
            raise JaxbartError(record.fault)
        yield record


def scan_records(path: str, *fields: Field, by_line: bool = False) -> Iterator[Record]:
    """Each row of a table or of JSON. A text file is one row, or with `by_line` many.

    A bad row comes with its `fault`. Only a fault that hides the rows after it is raised.
    """
    fields = fields or (Field("text"),)
    if Path(path).is_dir():
        for text_file in texts_in(Path(path)):
            records = scan_records(str(text_file), *fields, by_line=by_line)
            yield from (record._replace(id=text_file.name) for record in records)
        return
    name, count = display_name(path), 0
    with open_text(path) as file:
        for place, row in _rows(file, name, fields, by_line):
            count += 1
            yield _record(place, row, fields)
    if count == 0:
        raise JaxbartError(f"{name} has no rows; give it some text.")


def label_name(value: Any) -> str:
    """A label reads the same from a table's text as from JSON, and 1.0 is 1."""
    if isinstance(value, list | dict):
        raise JaxbartError(f"expected one text or number, not {json.dumps(value)[:40]}.")
    return re.sub(
        r"^(-?\d+)\.0$", r"\1", value.strip() if isinstance(value, str) else json.dumps(value)
    )


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def texts_in(folder: Path) -> list[Path]:
    paths = [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.is_file() and _suffix(path.name) in _TEXT_SUFFIXES
    ]
    if not paths:
        raise JaxbartError(f"The folder {folder} has no .txt or .md files; name the files to read.")
    return paths


def _rows(file: IO[str], name: str, fields: Sequence[Field], by_line: bool) -> Iterable[Row]:
    suffix = _suffix(name)
    if suffix in _TABLE_SUFFIXES:
        return table_rows(file, name, fields[0], "," if suffix == ".csv" else "\t")
    first_line = next((line for _, line in _lines(file, name)), "").strip()
    file.seek(0)
    unnamed_json = suffix not in _TEXT_SUFFIXES and first_line.startswith('{"')
    if suffix in _JSON_SUFFIXES or unnamed_json:
        # An array, or one object spread over lines, is a single document.
        whole = first_line.startswith("[") or first_line == "{"
        return _json_document(file, name) if whole else _json_lines(file, name)
    if len(fields) > 1:
        wanted = " and ".join(repr(field.name) for field in fields)
        raise JaxbartError(
            f"{name} is plain text; give JSONL, CSV or TSV with the fields {wanted}."
        )
    if by_line:
        return ((f"{name}, line {number}", _Line(line)) for number, line in _lines(file, name))
    return [(name, _within_limit(file.read(LARGEST_ROW + 1), name).strip())]


def _within_limit(text: str, place: str) -> str:
    if len(text) > LARGEST_ROW:
        raise JaxbartError(f"{place} has over {LARGEST_ROW:,} characters; split it up.")
    return text


def _lines(file: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        # Files joined with `cat` carry byte-order marks in the middle.
        if line := _within_limit(line, f"{name}, line {number}").removeprefix("\ufeff").strip():
            yield number, line


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        return JaxbartError(f"{name}, line {line} is not valid JSON ({cause}); fix it.")


def _json_lines(file: IO[str], name: str) -> Iterator[Row]:
    for number, line in _lines(file, name):
        yield f"{name}, line {number}", _parse_json(line, name, number)


def _json_document(file: IO[str], name: str) -> Iterator[Row]:
    document = _parse_json(file.read(), name, 1)
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{name}, item {number}", row


def _find_key(row: Mapping[str, Any], name: str) -> str | None:
    if name in row:
        return name
    return next((key for key in row if key.strip().casefold() == name.casefold()), None)


def _record(place: str, row: Any, fields: Sequence[Field]) -> Record:
    named = {fields[0].name: str(row)} if isinstance(row, str) else row
    if isinstance(row, JaxbartError):
        return Record((), place, fault=str(row))
    if not isinstance(named, dict):
        example = json.dumps({field.name: "..." for field in fields})
        return Record((), place, fault=f"{place} must be an object such as {example}.")
    id_key = _find_key(named, "id")
    record = Record(
        (), place, None if id_key is None else named[id_key], None, isinstance(row, _Line)
    )
    try:
        return record._replace(values=[_value(place, named, field) for field in fields])
    except JaxbartError as error:
        return record._replace(fault=str(error))


def _value(place: str, row: Mapping[str, Any], field: Field) -> Any:
    if (key := _find_key(row, field.name)) is None:
        raise JaxbartError(
            f"{place} has no field {field.name!r}; choose one of {list(row)} with {field.flag}."
        )
    value = row[key]
    if value is None or (isinstance(value, str) and not value.strip()):
        where = f" in {field.name!r}" if len(row) > 1 else ""
        raise JaxbartError(f"{place} is empty{where}; give it some text, or remove it.")
    if field.is_text and not isinstance(value, str):
        raise JaxbartError(f"{place}: {field.name!r} must be text, not {json.dumps(value)[:40]}.")
    return value
