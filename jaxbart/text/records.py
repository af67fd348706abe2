"""Read inputs from text, JSONL, JSON, CSV and TSV files, one at a time."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxbart.errors import JaxbartError
from jaxbart.text.files import display_name, open_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_TEXT_SUFFIXES = (".txt", ".md")
_SEPARATORS = ",\t;|"
_TITLE_LINES = 20
_LARGEST_FIELD = 2**27

Row = tuple[str, Any]  # Where it is, and its fields.


class Record(NamedTuple):
    text: str
    place: str  # File and line, for messages.
    id: Any = None


def read_records(path: str, field: str = "text") -> Iterator[Record]:
    """A text file is one input; each row of a table or of JSON is one, read from `field`."""
    if Path(path).is_dir():
        yield from _read_folder(Path(path), field)
        return
    name, count = display_name(path), 0
    with open_text(path) as file:
        for place, row in _rows(file, name, field):
            count += 1
            yield _record(place, row, field)
    if count == 0:
        raise JaxbartError(f"{name} has no rows; give it some text.")


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _read_folder(folder: Path, field: str) -> Iterator[Record]:
    paths = [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.is_file() and _suffix(path.name) in _TEXT_SUFFIXES
    ]
    if not paths:
        raise JaxbartError(f"The folder {folder} has no .txt or .md files; name the files to read.")
    for path in paths:
        yield from (record._replace(id=path.name) for record in read_records(str(path), field))


def _rows(file: IO[str], name: str, field: str) -> Iterable[Row]:
    suffix = _suffix(name)
    if suffix in _TABLE_SUFFIXES:
        return _table_rows(file, name, field, "," if suffix == ".csv" else "\t")
    first_line = next((line for line in file if line.strip()), "").strip()
    file.seek(0)
    unnamed_json = suffix not in _TEXT_SUFFIXES and first_line.startswith('{"')
    if suffix in _JSON_SUFFIXES or unnamed_json:
        # An array, or one object spread over lines, is a single document.
        whole = first_line.startswith("[") or first_line == "{"
        return _json_document(file, name) if whole else _json_lines(file, name)
    return [(name, {field: file.read().strip()})]


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise JaxbartError(f"{name}, line {line} is not valid JSON ({cause}); fix it.") from None


def _json_lines(file: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        # Files joined with `cat` carry byte-order marks in the middle.
        if line := line.removeprefix("\ufeff").strip():
            yield f"{name}, line {number}", _parse_json(line, name, number)


def _json_document(file: IO[str], name: str) -> Iterator[Row]:
    document = _parse_json(file.read(), name, 1)
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{name}, item {number}", row


def _table_rows(file: IO[str], name: str, field: str, usual: str) -> Iterator[Row]:
    header_line, separator, header = _find_header(file, name, field, usual)
    csv.field_size_limit(_LARGEST_FIELD)
    start = file.tell()
    quoted = separator != "\t" or _quotes_pair_up(file, separator)
    file.seek(start)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        file, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
    )
    while True:
        place = f"{name}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise JaxbartError(f"{place} has a misplaced quote ({error}); fix it.") from None
        if cells is None:
            return
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise JaxbartError(
                f"{place} has more cells than the header's {len(header)}; "
                f"put quotes around text that contains {separator!r}."
            )
        if any(cells) and cells != header:
            yield (
                place,
                dict(zip(header, itertools.chain(cells, itertools.repeat("")), strict=False)),
            )


def _quotes_pair_up(file: IO[str], separator: str) -> bool:
    """Whether a TSV is quoted as spreadsheets do. In plain TSV a quote is only a character."""
    try:
        for _ in csv.reader(file, delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _find_header(file: IO[str], name: str, field: str, usual: str) -> tuple[int, str, list[str]]:
    """Read up to the line that names `field`, past any title above it."""
    first_line = ""
    for number in range(1, _TITLE_LINES + 1):
        line = file.readline()[:4096].rstrip("\n")
        first_line = first_line or line
        for separator in usual + _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            header = [cell.strip() for cell in cells]
            if matches := [cell for cell in header if cell.casefold() == field.casefold()]:
                if matches.count(field) > 1:
                    raise JaxbartError(f"{name} has two columns named {field!r}; rename one.")
                return number, separator, header
    raise JaxbartError(
        f"{name} has no column {field!r} (it begins {first_line[:80]!r}); choose one with --field."
    )


def _find_key(row: Mapping[str, Any], name: str) -> str | None:
    if name in row:
        return name
    return next((key for key in row if key.strip().casefold() == name.casefold()), None)


def _record(place: str, row: Any, field: str) -> Record:
    if isinstance(row, str):
        row = {field: row}
    if not isinstance(row, dict):
        raise JaxbartError(f'{place} must be an object such as {{"{field}": "..."}}.')
    if (key := _find_key(row, field)) is None:
        raise JaxbartError(
            f"{place} has no field {field!r}; choose one of {list(row)} with --field."
        )
    text = row[key]
    if text is not None and not isinstance(text, str):
        raise JaxbartError(f"{place}: {field!r} must be text, not {json.dumps(text)[:40]}.")
    if not text or text.isspace():
        raise JaxbartError(f"{place} is empty; give it some text, or remove it.")
    id_key = _find_key(row, "id")
    return Record(text, place, None if id_key is None else row[id_key])
