"""A glossary's file: a JSON object, or a table in which two columns must be found."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from jaxbart.errors import JaxbartError
from jaxbart.files.formats import format_by_signature
from jaxbart.files.headers import TITLE_LINES
from jaxbart.files.tables import table_cells
from jaxbart.files.text import (
    as_text,
    display_name,
    first_bytes,
    first_line,
    open_bytes,
    whole_text,
)
from jaxbart.files.workbooks import NoValue, without_value, workbook_cells

_ROLES = ("(source|src|term|from|original)", "(target|tgt|translation|to)")
_NOUN = "(term|text|word|phrase|string)s?"
_NAME_THEM = "name the two columns in a header: source,target"

Rows = list[tuple[int, list[str]]]  # Each has its number in the file.
Languages = tuple[str | None, str | None]


def read_glossary(
    path: str, encoding: str | None = None, languages: Languages = (None, None)
) -> dict[str, str]:
    """Terms and their translations. A header may name its columns by the two `languages`."""
    name, glossary = display_name(path), dict[str, str]()
    for place, term, translation in _entries(path, name, encoding, languages):
        if glossary.setdefault(term, translation) != translation:
            raise JaxbartError(f"{place} translates {term!r} again; keep one.")
    if not glossary:
        raise JaxbartError(f"{name} is empty, or has only a header; give it some terms.")
    return glossary


def _entries(
    path: str, name: str, encoding: str | None, languages: Languages
) -> Iterator[tuple[str, str, str]]:
    with open_bytes(path) as raw:
        if format_by_signature(first_bytes(raw)) == "xlsx":
            unit, rows = "row", workbook_cells(raw, name)
        else:
            with as_text(raw, name, encoding) as file:
                if first_line(file, name).startswith("{"):
                    yield from ((name, *pair) for pair in _json_pairs(whole_text(file, name), name))
                    return
                unit, rows = "line", table_cells(file, name)
    for number, cells in _two_columns(rows, f"{name}, {unit}", languages):
        place = f"{name}, {unit} {number}"
        for cell in cells:
            if isinstance(cell, NoValue):
                raise without_value(place, cell)
        if len(cells) != 2 or not all(cells):
            raise JaxbartError(
                f"{place} must have a term and its translation, with a tab or a comma between "
                f"them; mend it, or {_NAME_THEM}"
            )
        yield place, str(cells[0]), str(cells[1])


def _json_pairs(text: str, name: str) -> Sequence[tuple[str, str]]:
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise JaxbartError(f"{name} is not one JSON object ({error}); mend it.") from None


def _two_columns(rows: Rows, place: str, languages: Languages) -> Rows:
    """The columns that a header names. With no header, those that are not empty."""
    language_of = functools.partial(_language, known=_language_names(languages))
    source, target = (code and (language_of(code) or code) for code in languages)
    above = Rows()
    for index, (number, header) in enumerate(rows[:TITLE_LINES]):
        if columns := _by_language(header, language_of, source, target) or _by_role(header):
            if alike := [line for line, cells in above if _filled(cells) == _filled(header)]:
                raise JaxbartError(
                    f"{place} {alike[0]} stands above the header, and may be a title or a term; "
                    "delete it, or move the header to the top."
                )
            below = [(line, cells) for line, cells in rows[index + 1 :] if cells != header]
            _require_one_target(header, below, language_of, target, place)
            return [(line, _chosen(cells, columns, len(header))) for line, cells in below]
        names_languages = len(set(map(language_of, header)) - {None}) > 1
        if (names_languages or _has_roles(header)) and all(_filled(x) < 2 for _, x in above):
            raise JaxbartError(
                f"{place} {number} looks like a header, but does not show which column is the "
                f"source and which the target; give --from and --to as it has them, or {_NAME_THEM}"
            )
        above.append((number, header))
    used = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    first = min(used, default=0)
    return [(line, _chosen(cells, (first, first + 1), first + 2)) for line, cells in rows]


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _chosen(cells: list[str], columns: tuple[int, int], width: int) -> list[str]:
    """Nothing, if the row is too short, or wider than the table."""
    fits = len(cells) > max(columns) and not any(cells[width:])
    return [cells[column] for column in columns] if fits else []


def _by_language(
    header: Sequence[str],
    language_of: Callable[[str], str | None],
    source: str | None,
    target: str | None,
) -> tuple[int, int] | None:
    named = {column: x for column, cell in enumerate(header) if (x := language_of(cell))}
    sources, targets = (
        [column for column, x in named.items() if (x == own if own else other and x != other)]
        for own, other in ((source, target), (target, source))
    )
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def _by_role(header: Sequence[str]) -> tuple[int, int] | None:
    """Beside "Source", the column "Source language" is not the source; alone, it is."""
    for ending in (f"([ _]{_NOUN})?", r"(\W.*|_.*)?"):
        sources, targets = (_columns_named(role + ending, header) for role in _ROLES)
        if len(sources) == len(targets) == 1:
            return sources[0], targets[0]
    return None


def _has_roles(header: Sequence[str]) -> bool:
    return all(_columns_named(role + r"(\W.*|_.*)?", header) for role in _ROLES)


def _columns_named(pattern: str, header: Sequence[str]) -> list[int]:
    return [column for column, cell in enumerate(header) if re.fullmatch(pattern, cell, re.I)]


def _require_one_target(
    header: Sequence[str],
    rows: Rows,
    language_of: Callable[[str], str | None],
    target: str | None,
    place: str,
) -> None:
    """Some tools export the terms of several languages in one table."""
    for column in _columns_named(r"(target|tgt)[ _]?lang(uage)?", header) if header[2:] else ():
        for number, cells in rows:
            language = language_of(cells[column]) if column < len(cells) else None
            if language and (target := target or language) != language:
                raise JaxbartError(
                    f"{place} {number} is for {cells[column]}, and the translation is into "
                    f"{target}; keep only the rows of one language."
                )


def _language(cell: str, known: dict[str, str]) -> str | None:
    """The code of the language that a cell names, as "de", "de_DE" or "Term (German)" do."""
    cell = cell.casefold()
    words = re.sub(rf"\b({'|'.join(_ROLES)}|{_NOUN})\b", "", cell.replace("_", "-"))
    found = re.fullmatch(r"\W*(\w[\w ]*?)(-\w{2,4})*\W*(\(.*\))?", words)
    return known.get(found[1]) if found else None


def _language_names(languages: Languages) -> dict[str, str]:
    """Each language's code by its codes, and by its name in English and in the `languages`."""
    import babel  # Late, to keep `--help` fast.

    codes = [code for code in map(str, babel.Locale("en").languages) if len(code) == 2]
    aliases: Any = babel.core.get_global("language_aliases")  # Such as "deu".
    known = {x: code for x, code in aliases.items() if len(x) == 3 and code in codes}
    known |= {code: code for code in codes}
    own = [re.split("[-_]", code.lower())[0] for code in languages if code]
    known = {code: code for code in own} | known
    for spoken in ("en", *(known[code] for code in own)):
        with suppress(ValueError, babel.UnknownLocaleError):
            names = babel.Locale(spoken).languages
            known |= {names[code].casefold(): code for code in codes if code in names}
    return known
