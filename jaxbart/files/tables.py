"""Rows of CSV and TSV files, as spreadsheets and scripts save them."""

import csv
import functools
import importlib.util
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from jaxbart.errors import JaxbartError
from jaxbart.files.rows import LARGEST_ROW, Field, Row, find_key
from jaxbart.files.text import first_line

_SEPARATORS = ",\t;|"
_TITLE_LINES = 20
_LONGEST_HEADER = 1 << 20
_ROWS_THAT_SHOW_A_HABIT = 100


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    is_spaced: bool  # A space follows the separator.


class _TableRow(NamedTuple):
    line: int
    cells: list[str]
    source: str  # As it stands in the file, which may be on several lines.


@functools.cache
def _parser() -> Any:
    """Our own instance of the `csv` module's parser, whose limit on a cell is ours to raise.

    `csv.field_size_limit` would raise it for everyone in the process.
    """
    spec: Any = importlib.util.find_spec("_csv")
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(LARGEST_ROW)
    return parser


def find_header(file: IO[str], field: Field, usual: str = ",") -> Header | None:
    """The line that names `field`, past any title above it. The `usual` separator is tried first.

    The file is left at its start.
    """
    lines = [file.readline(_LONGEST_HEADER).removeprefix("\ufeff") for _ in range(_TITLE_LINES)]
    file.seek(0)
    for (number, line), separator in itertools.product(enumerate(lines, 1), usual + _SEPARATORS):
        [cells] = _parser().reader([line], delimiter=separator, skipinitialspace=True)
        names = [cell.strip() for cell in cells]
        if find_key(names, field.name) is not None:
            return Header(number, separator, names, f"{separator} " in line)
    return None


def table_rows(file: IO[str], name: str, fields: Sequence[Field], usual: str) -> Iterator[Row]:
    """The rows under the header that names the first of `fields`."""
    header = find_header(file, fields[0], usual)
    if header is None:
        raise JaxbartError(
            f"{name} has no column {fields[0].name!r} (it begins {first_line(file, name)[:80]!r}); "
            f"choose one with {fields[0].flag}, or give --lines if each line is a text."
        )
    names, separator = header.names, header.separator
    for field in fields:
        if names.count(field.name) > 1:
            raise JaxbartError(f"{name} has two columns named {field.name!r}; rename one.")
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


def _rows(file: IO[str], name: str, header: Header, is_quoted: bool) -> Iterator[_TableRow]:
    file.seek(0)
    lines, sources = itertools.tee(itertools.islice(iter(file.readline, ""), header.line, None))
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = _parser().reader(
        lines, delimiter=header.separator, quoting=quoting, strict=True, skipinitialspace=True
    )
    lines_read = 0
    try:
        for cells in reader:
            source = "".join(itertools.islice(sources, reader.line_num - lines_read))
            yield _TableRow(header.line + lines_read + 1, [x.strip() for x in cells], source)
            lines_read = reader.line_num
    except _parser().Error as error:
        place = f"{name}, line {header.line + lines_read + 1}"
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
            lines = [line for line in row.source.split("\n") if line.strip()]
            if len(lines) > 1 and all(line.count("\t") == tabs for line in lines):
                if tabs:
                    return False  # Whole rows lie between two quotes that only happen to pair up.
                doubtful = doubtful or row
    except JaxbartError:
        return False
    if doubtful:
        last = doubtful.line + doubtful.source.rstrip().count("\n")
        warnings.warn(
            f"{name}, lines {doubtful.line} to {last} are read as one text, since quotes enclose "
            "them; if each line is a text, remove the header and give --lines.",
            stacklevel=1,
        )
    return True


def _runs_on(row: _TableRow, column: int, separator: str) -> bool:
    """Whether an unquoted cell is followed by the separator and a space, as within a sentence."""
    cells = row.cells[column : column + 2]
    joined = f"{separator} ".join(cells)
    is_padded = f"{joined} " in row.source  # Spaces on both sides only set a cell off.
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
