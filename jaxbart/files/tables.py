"""Rows of CSV and TSV files, as spreadsheets and scripts save them."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any

from jaxbart.errors import JaxbartError
from jaxbart.files.rows import LARGEST_ROW, Field, Row

_SEPARATORS = ",\t;|"
_TITLE_LINES = 20


def table_rows(file: IO[str], name: str, field: Field, usual: str) -> Iterator[Row]:
    """The rows under the header that names `field`. The `usual` separator is tried first."""
    header_line, separator, header = _find_header(file, name, field, usual)
    csv.field_size_limit(LARGEST_ROW)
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
            remedy = f"put quotes around text that contains {separator!r}"
            fault = f"{place} has more cells than the header's {len(header)}; {remedy}."
            yield place, JaxbartError(fault)
        elif any(cells) and cells != header:
            yield place, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))


def _quotes_pair_up(file: IO[str], separator: str) -> bool:
    """Whether a TSV is quoted as spreadsheets do. In plain TSV a quote is only a character."""
    try:
        for _ in csv.reader(file, delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _find_header(file: IO[str], name: str, field: Field, usual: str) -> tuple[int, str, list[str]]:
    """Read up to the line that names `field`, past any title above it."""
    first_line = ""
    for number in range(1, _TITLE_LINES + 1):
        line = file.readline()[:4096].rstrip("\n")
        first_line = first_line or line
        for separator in usual + _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            header = [cell.strip() for cell in cells]
            if matches := [cell for cell in header if cell.casefold() == field.name.casefold()]:
                if matches.count(field.name) > 1:
                    raise JaxbartError(f"{name} has two columns named {field.name!r}; rename one.")
                return number, separator, header
    raise JaxbartError(
        f"{name} has no column {field.name!r} (it begins {first_line[:80]!r}); "
        f"choose one with {field.flag}."
    )
