"""Rows of Excel workbooks."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from jaxbart.errors import JaxbartError
from jaxbart.files.headers import TITLE_LINES, Header, choose_header, require_distinct_columns
from jaxbart.files.rows import LARGEST_ROW, Field, Row
from jaxbart.files.text import tidied

_MOST_ROWS = 2**20  # Excel's own limit.
# A workbook is a zip file, and a small one can unpack to gigabytes.
_ALWAYS_UNPACKED, _MOST_UNPACKED, _MOST_GROWTH = 2**26, 2**30, 100


class NoValue(str):
    """A cell that shows an error, or a formula that was never calculated. Its text says which."""


class _Sheet(NamedTuple):
    """openpyxl gives either a sheet's values or its formulas, so each sheet is opened twice."""

    values: Any
    formulas: Any


def workbook_rows(raw: IO[bytes], name: str, fields: Sequence[Field]) -> Iterator[Row]:
    """The rows of the one sheet that has the first of `fields`. Cells are text, as in a CSV."""
    with _visible_sheets(raw, name) as sheets:
        sheet, header = _sheet_with(fields[0], sheets, name)
        require_distinct_columns(header, fields, name)
        wanted = [x for x in map(header.column_of, fields) if x is not None]
        width = header.width
        for number, cells in _numbered_rows(sheet, name, width):
            is_header_again = width > 1 and cells == header.names[:width]
            if number <= header.line or is_header_again:
                continue
            place, cells = f"{name}, row {number}", cells + [""] * (width - len(cells))
            if missing := [cells[x] for x in wanted if isinstance(cells[x], NoValue)]:
                yield place, without_value(place, missing[0])
            else:
                yield place, dict(zip(header.names, cells, strict=False))


def workbook_cells(raw: IO[bytes], name: str) -> list[tuple[int, list[str]]]:
    """The numbered rows of a small workbook, which must have only one sheet that is filled in."""
    with _visible_sheets(raw, name) as sheets:
        filled = [rows for sheet in sheets if (rows := list(_numbered_rows(sheet, name)))]
    if len(filled) > 1:
        raise JaxbartError(f"{name} has several sheets; save the one to read as a file of its own.")
    return filled[0] if filled else []


def without_value(place: str, cell: str) -> JaxbartError:
    return JaxbartError(f"{place} has {cell} in place of a text; mend it, and save from Excel.")


@contextmanager
def _visible_sheets(raw: IO[bytes], name: str) -> Iterator[list[_Sheet]]:
    import openpyxl  # Late, to keep `--help` fast.

    try:
        _require_modest_size(zipfile.ZipFile(raw).infolist(), name)
        with warnings.catch_warnings(action="ignore"):  # It warns of styles that it drops.
            books = [
                openpyxl.load_workbook(raw, read_only=True, data_only=x) for x in (True, False)
            ]
        sheets = map(_Sheet, *(book.worksheets for book in books))
        yield [sheet for sheet in sheets if sheet.values.sheet_state == "visible"]
    except JaxbartError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML parsers raise.
        raise JaxbartError(
            f"{name} is not plain text, nor a whole .xlsx workbook ({error!s:.200}); save it as "
            "text, JSONL, CSV or .xlsx."
        ) from None


def _require_modest_size(parts: Sequence[zipfile.ZipInfo], name: str) -> None:
    unpacked, packed = sum(x.file_size for x in parts), sum(x.compress_size for x in parts)
    if unpacked > (most := min(max(_MOST_GROWTH * packed, _ALWAYS_UNPACKED), _MOST_UNPACKED)):
        raise JaxbartError(
            f"{name} unpacks to {unpacked:,} bytes, over the limit of {most:,} for a workbook of "
            "its size; save it as CSV."
        )


def _sheet_with(field: Field, sheets: Sequence[_Sheet], name: str) -> tuple[_Sheet, Header]:
    found = []
    for sheet in sheets:
        top = itertools.starmap(Header, _numbered_rows(sheet, name, last_row=TITLE_LINES))
        candidates = [x for x in top if x.column_of(field) is not None]
        if header := choose_header(candidates, field, name):
            found.append((sheet, header))
    if not found:
        raise JaxbartError(f"{name} has no column {field.name!r}; choose one with {field.flag}.")
    if len(found) > 1:
        titles = ", ".join(repr(sheet.values.title) for sheet, _ in found)
        raise JaxbartError(
            f"In {name}, the sheets {titles:.200} each have a column {field.name!r}; save the one "
            "to read as a file of its own."
        )
    return found[0]


def _numbered_rows(
    sheet: _Sheet, name: str, width: int | None = None, last_row: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, up to `width` columns."""
    for view in sheet:
        view.reset_dimensions()  # Some programs record too few rows, and the rest would be lost.
    rows = zip(sheet.values.iter_rows(), sheet.formulas.iter_rows(), strict=True)
    for number, (values, formulas) in enumerate(itertools.islice(rows, last_row), 1):
        if number > _MOST_ROWS:
            raise JaxbartError(f"{name} has a row past Excel's {_MOST_ROWS:,}; save it as CSV.")
        if values and any(x.value is not None for x in formulas):
            cells = list(map(_as_text, values[:width], formulas))
            if max(map(len, cells)) > LARGEST_ROW:
                raise JaxbartError(
                    f"{name}, row {number} has a cell of over {LARGEST_ROW:,} characters; split it."
                )
            if any(cells):
                yield number, cells


def _as_text(cell: Any, formula: Any) -> str:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return NoValue(f"the error {cell.value}")
    if cell.value is None:
        is_uncalculated = formula.data_type == "f" and cell.data_type == "n"
        return NoValue("a formula with no stored value") if is_uncalculated else ""
    # Excel escapes each half of an emoji's surrogate pair, and this joins them again.
    halves = unescape(str(cell.value)).encode("utf-16-le", "surrogatepass")
    return tidied(halves.decode("utf-16-le", "surrogatepass"))
