"""Rows of CSV and TSV files, as spreadsheets and scripts save them."""

import csv
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from jaxbart.errors import JaxbartError
from jaxbart.files.headers import TITLE_LINES, Header, choose_header, require_distinct_columns
from jaxbart.files.rows import LARGEST_ROW, Field, Row, find_key
from jaxbart.files.text import first_line, limited_lines, tidied

_SEPARATORS = ",\t;|"
_COLUMN_NAME = re.compile(r"[^\W\d][\w .#/()-]{0,40}|Unnamed: \d+")
_LINE_END = re.compile(r"\r\n?|\n")
_HINT = re.compile(r'"?sep=.?"?')  # A first line that tells Excel the separator.
_LONGEST_HEADER = 1 << 20
_ROWS_THAT_SHOW_A_HABIT = 100


class _TableRow(NamedTuple):
    line: int
    cells: list[str]
    source: str  # The raw text of the row, which may span several lines.


@functools.cache
def _parser() -> Any:
    """A private instance of the `csv` module's parser, so that its cell size limit can be raised.

    `csv.field_size_limit` would raise it for everyone in the process.
    """
    spec: Any = importlib.util.find_spec("_csv")
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(LARGEST_ROW)
    return parser


def find_header(file: IO[str], name: str, field: Field, usual: str = ",") -> Header | None:
    """The line that names `field`, past any title above it. The `usual` separator is tried first.

    The file is left at its start.
    """
    candidates: list[Header] = []
    for number, line in enumerate(_top_lines(file), 1):
        readings = (_as_header(number, line, separator) for separator in usual + _SEPARATORS)
        candidates += itertools.islice((x for x in readings if x.column_of(field) is not None), 1)
    return choose_header(candidates, field, name)


def apparent_header(file: IO[str], name: str, field: Field) -> Header | None:
    """The header, if a file of unknown format looks like a table. It is left at its start.

    A header names `field` or is a first line of short names, and the rows below it are as wide.
    """
    lines = _top_lines(file)

    def has_rows(header: Header) -> bool:
        below = _parser().reader(lines[header.line :], delimiter=header.separator)
        widths = [len(cells) for cells in below if any(cells)]
        return set(widths[:-1] or widths) == {len(header.names)}  # The last may be cut short.

    named = find_header(file, name, field)
    if named and named.width > 1 and (has_rows(named) or (named.line == 1 and not named.is_spaced)):
        return named
    for header in (_as_header(1, lines[0], separator) for separator in _SEPARATORS):
        names = list(filter(None, header.names))
        are_names = len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names))
        if (
            are_names and not header.is_spaced and has_rows(header)
        ):  # Prose has spaces after commas.
            return header
    return None


def _top_lines(file: IO[str]) -> list[str]:
    lines = [file.readline(_LONGEST_HEADER).removeprefix("\ufeff") for _ in range(TITLE_LINES)]
    file.seek(0)
    return lines


def _as_header(number: int, line: str, separator: str) -> Header:
    [cells] = _parser().reader([line], delimiter=separator, skipinitialspace=True)
    return Header(number, [cell.strip() for cell in cells], separator, f"{separator} " in line)


def table_rows(file: IO[str], name: str, fields: Sequence[Field], usual: str) -> Iterator[Row]:
    """The rows under the header that names the first of `fields`."""
    header = find_header(file, name, fields[0], usual)
    if header is None:
        raise JaxbartError(
            f"{name} has no column {fields[0].name!r} (it begins {first_line(file, name)[:80]!r}); "
            f"choose one with {fields[0].flag}, or give --lines if each line is a text."
        )
    require_distinct_columns(header, fields, name)
    names, separator = header.names, header.separator
    is_quoted = separator != "\t" or _is_quoted_tsv(file, name, header)
    tight = _tight_columns(_rows(file, name, header, is_quoted), header, fields)
    for row in _rows(file, name, header, is_quoted):
        place, remedy = f"{name}, line {row.line}", f"put quotes around text that has {separator!r}"
        if any(row.cells[len(names) :]):
            fault = f"{place} has more cells than the header's {len(names)}; {remedy}."
            yield place, JaxbartError(fault)
        elif cut := [names[x] for x in tight if _runs_on(row, x, separator)]:
            fault = f"{place}: {cut[0]!r} seems to run on into the next column; {remedy}"
            yield place, JaxbartError(f"{fault}, or remove the space after it.")
        elif not _is_filler(row, names):
            yield place, dict(itertools.zip_longest(names, row.cells[: len(names)], fillvalue=""))


def table_cells(file: IO[str], name: str) -> list[tuple[int, list[str]]]:
    """The numbered rows of a small table that may have no header, and `=` or `=>` for separator."""
    readings, faults = list[list[tuple[int, list[str]]]](), list[JaxbartError]()
    for separator in "\t,;|=":
        header = Header(0, ["", ""], separator)
        try:
            is_quoted = separator != "\t" or _is_quoted_tsv(file, name, header)
            rows = [x for x in _rows(file, name, header, is_quoted) if any(x.cells)]
        except JaxbartError as error:
            faults.append(error)
            continue
        for row in rows if separator == "=" else ():
            row.cells[1:] = [cell.removeprefix(">").lstrip() for cell in row.cells[1:]]
        readings.append([(x.line, x.cells) for x in rows if not _HINT.fullmatch(x.source.strip())])

    def fit(rows: list[tuple[int, list[str]]]) -> tuple[float, int]:
        """The right separator splits the most rows. Of those that tie, it gives the most pairs."""
        widths = [sum(map(bool, cells)) for _, cells in rows]
        return sum(width > 1 for width in widths) / max(len(rows), 1), widths.count(2)

    best = max(readings, key=fit, default=[])
    if faults and not fit(best)[0]:
        raise faults[0]
    return best


def _rows(file: IO[str], name: str, header: Header, is_quoted: bool) -> Iterator[_TableRow]:
    file.seek(0)
    lines, sources = itertools.tee(itertools.islice(limited_lines(file, name), header.line, None))
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = _parser().reader(
        lines, delimiter=header.separator, quoting=quoting, strict=True, skipinitialspace=True
    )
    lines_read = 0
    try:
        for cells in reader:
            source = "".join(itertools.islice(sources, reader.line_num - lines_read))
            yield _TableRow(header.line + lines_read + 1, list(map(tidied, cells)), source)
            lines_read = reader.line_num
    except _parser().Error as error:
        place = f"{name}, line {header.line + lines_read + 1}"
        if "field limit" in str(error):
            raise JaxbartError(
                f"{place} has a cell of over {LARGEST_ROW:,} characters; split it up, or close "
                "its quote if that is missing."
            ) from None
        raise JaxbartError(f"{place} has a misplaced quote ({error}); fix it.") from None


def _is_filler(row: _TableRow, names: list[str]) -> bool:
    """A blank row, or the header again where files were joined.

    With one column, `""` is an empty text and the header's word is a text like any other.
    """
    if len(names) == 1:
        return not row.source.strip()
    return not any(row.cells) or row.cells == names


def _is_quoted_tsv(file: IO[str], name: str, header: Header) -> bool:
    """Whether a TSV is quoted as spreadsheets do. In plain TSV a quote is only a character."""
    tabs, doubtful = len(header.names) - 1, None
    try:
        for row in _rows(file, name, header, is_quoted=True):
            lines = [line for line in _LINE_END.split(row.source) if line.strip()]
            if len(lines) > 1 and all(line.count("\t") == tabs for line in lines):
                if tabs:
                    return False  # Whole rows lie between two quotes that only happen to pair up.
                doubtful = doubtful or row
    except JaxbartError:
        return False
    if doubtful:
        last = doubtful.line + len(_LINE_END.findall(doubtful.source.rstrip()))
        raise JaxbartError(
            f"In {name}, quotes enclose lines {doubtful.line} to {last}. If those are one text, "
            "save the file as CSV; if each line is a text, remove the header and give --lines."
        )
    return True


def _runs_on(row: _TableRow, column: int, separator: str) -> bool:
    """Whether an unquoted cell is followed by the separator and a space, as within a sentence."""
    cells = row.cells[column : column + 2]
    joined = f"{separator} ".join(cells)
    is_padded = f"{joined} " in row.source  # Spaces on both sides are only padding.
    return len(cells) == 2 and all(cells) and joined in row.source and not is_padded


def _tight_columns(rows: Iterator[_TableRow], header: Header, fields: Sequence[Field]) -> list[int]:
    """The columns of text that, in this file, are not usually followed by a space.

    There, `1,Good, but slow` under `id,text,label` is a text cut at its comma.
    """
    if header.separator not in ",;" or header.is_spaced:
        return []
    sample = [x for x in itertools.islice(rows, _ROWS_THAT_SHOW_A_HABIT) if any(x.cells)]
    texts = {find_key(header.names, field.name) for field in fields if field.is_text}
    return [
        column
        for column, name in enumerate(header.names)
        if name in texts
        and 2 * sum(_runs_on(row, column, header.separator) for row in sample) <= len(sample) + 1
    ]
