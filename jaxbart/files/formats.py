"""Decide how a file is read: by what the user says, by its name, or by how it begins."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from jaxbart.errors import JaxbartError
from jaxbart.files.columnar import ARROW_FILE
from jaxbart.files.json_rows import is_json
from jaxbart.files.rows import Field, InputFormat
from jaxbart.files.tables import apparent_header, find_header
from jaxbart.files.text import first_line

_BY_SUFFIX: dict[str, InputFormat] = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_SIGNATURES: dict[bytes, InputFormat] = {
    b"PAR1\x15": "parquet",
    ARROW_FILE: "arrow",
    b"\xff\xff\xff\xff": "arrow",  # A stream.
    b"PK\x03\x04": "xlsx",
}
_SETTINGS_FILES = ("dataset_info.json", "dataset_infos.json", "state.json")  # Of `datasets`.
_NOTES = ("readme", "license", "licence")  # They describe a data set, and are no part of it.
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")


def format_by_name(name: str) -> InputFormat | None:
    return _BY_SUFFIX.get(Path(name.lower().removesuffix(".gz")).suffix)


def is_named_as_text(path: Path) -> bool:
    """Whether it is a text file, or a folder of them."""
    return all(
        format_by_name(x.name) == "text" for x in (files_in(path) if path.is_dir() else [path])
    )


def format_by_signature(head: bytes) -> InputFormat | None:
    """The binary format that a file's first bytes announce, if any."""
    return next((format for start, format in _SIGNATURES.items() if head.startswith(start)), None)


def format_by_content(file: IO[str], name: str, fields: Sequence[Field]) -> InputFormat:
    """Detect the format of a pipe, a `.txt`, or a file with an unknown extension.

    Content that looks like rows is never read as one text. It is read as rows, or refused if the
    file's name says that it is text or if it lacks the default field.
    """
    start, is_named_text = first_line(file, name), format_by_name(name) == "text"
    wants_fields = len(fields) > 1 or fields[0].is_given
    is_json_like = start in ("[", "{") or (is_json(start) and start[1:].lstrip(" [{")[:1] == '"')
    is_json_like |= (wants_fields or not is_named_text) and start.startswith(('{"', '[{"'))
    format: InputFormat
    if is_json_like:
        format, is_certain = "json", not is_named_text
    elif header := (
        (wants_fields and find_header(file, name, fields[0]))
        or apparent_header(file, name, fields[0])
    ):
        format = "tsv" if header.separator == "\t" else "csv"
        is_certain = not is_named_text and header.column_of(fields[0]) is not None
    elif start == fields[0].name and not is_named_text:  # The header of a single column.
        format, is_certain = "csv", False
    else:
        return "text"
    if not (is_certain or wants_fields):
        raise JaxbartError(
            f"{name} looks like {format.upper()}; to read its rows give --input-format {format} "
            f"or {fields[0].flag}, and to read it as plain text give --input-format text."
        )
    return format


def files_in(folder: Path, *, only_texts: bool = False) -> list[Path]:
    """The files to read from a folder: its texts, or else its one data file or its shards."""
    texts = [x for x in _visible_files(folder) if format_by_name(x.name) == "text"]
    data = [
        path
        for path in (*_visible_files(folder), *_visible_files(folder / "data"))
        if format_by_name(path.name) not in (None, "text") and path.name not in _SETTINGS_FILES
    ]
    if texts and (only_texts or not (data and all(x.stem.lower() in _NOTES for x in texts))):
        # A file with a journal is the output of a job over these texts.
        others = [x for x in data if not x.with_name(f".{x.name}.job").exists()]
        if others and not only_texts:
            raise JaxbartError(
                f"The folder {folder} holds texts and also {others[0].relative_to(folder)}; name "
                "the files to read, or give --input-format text for the texts alone."
            )
        return texts
    if not data:
        raise JaxbartError(f"The folder {folder} has no texts or data; name the files to read.")
    if len({_SHARD_NUMBER.sub("", x.name) for x in data}) > 1:
        choices = ", ".join(str(x.relative_to(folder)) for x in data)
        raise JaxbartError(f"The folder {folder} holds {choices:.300}; name the files to read.")
    return data


def _visible_files(folder: Path) -> list[Path]:
    """All files but hidden ones and the `~$` file that Excel keeps beside an open workbook."""
    return [x for x in sorted(folder.glob("[!.]*")) if x.is_file() and x.name[:2] != "~$"]
