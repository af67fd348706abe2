"""Decide how a file is read: by what the user says, by its name, or by how it begins."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from jaxbart.errors import JaxbartError
from jaxbart.files.json_rows import is_json
from jaxbart.files.rows import Field, InputFormat
from jaxbart.files.tables import find_header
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
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_NOTES = ("readme", "license", "licence")  # They describe a data set, and are no part of it.
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")


def format_by_name(name: str) -> InputFormat | None:
    return _BY_SUFFIX.get(Path(name.lower().removesuffix(".gz")).suffix)


def format_by_content(file: IO[str], name: str, fields: Sequence[Field]) -> InputFormat:
    """For a pipe, an odd name or a `.txt`, which is plain text unless the user asks for fields."""
    start = first_line(file, name)
    wants_fields = len(fields) > 1 or fields[0].is_given
    if start.startswith('{"') and format_by_name(name) is None:
        return "jsonl"
    if wants_fields and (is_json(start) or start in ("[", "{") or start.startswith(('{"', '[{"'))):
        return "json"
    if header := find_header(file, fields[0]):
        format: InputFormat = "tsv" if header.separator == "\t" else "csv"
        if wants_fields:
            return format
        if header.line == 1 and len(header.names) > 1 and not header.is_spaced:
            _warn_of_lookalike(name, format)
    elif start.startswith(('{"', '[{"')) and is_json(start):
        _warn_of_lookalike(name, "jsonl")
    return "text"


def _warn_of_lookalike(name: str, format: InputFormat) -> None:
    warnings.warn(
        f"{name} is read as plain text, but looks like {format.upper()}; "
        f"give --input-format {format} or --input-format text.",
        stacklevel=1,
    )


def files_in(folder: Path) -> list[Path]:
    """What a folder stands for: its texts, or else its one data file, which may be in shards."""
    texts = [x for x in _visible_files(folder) if format_by_name(x.name) == "text"]
    data = [
        path
        for path in (*_visible_files(folder), *_visible_files(folder / "data"))
        if format_by_name(path.name) not in (None, "text")
    ]
    # Beside other data, a .json file holds settings, as in what `datasets` saves.
    data = [x for x in data if format_by_name(x.name) != "json"] or data
    if texts and not (data and all(x.stem.lower() in _NOTES for x in texts)):
        if left_out := [x for x in data if format_by_name(x.name) != "json"]:
            warnings.warn(
                f"Only the texts in {folder} are read; to read {left_out[0]}, name it.",
                stacklevel=1,
            )
        return texts
    if not data:
        raise JaxbartError(f"The folder {folder} has no texts or data; name the files to read.")
    if len({_SHARD_NUMBER.sub("", x.name) for x in data}) > 1:
        choices = ", ".join(str(x.relative_to(folder)) for x in data)
        raise JaxbartError(f"The folder {folder} holds {choices:.300}; name the files to read.")
    return data


def _visible_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("[!.]*")) if path.is_file()]
