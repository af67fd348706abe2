"""Open a user's file or pipe, whatever its line ends or compression."""

import gzip
import io
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from jaxbart.errors import JaxbartError
from jaxbart.files.rows import LARGEST_ROW
from jaxbart.storage import temporary_file, writing_temporary_file

STANDARD_INPUT = "-"
_DOCUMENT_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"{\\rtf")
_LINE_END = re.compile(r"\r\n?")


class _Tidied(str):
    verbatim: str


def tidied(text: str) -> str:
    """The text with no white space around it, and `\\n` ending its lines. `verbatim` undoes it."""
    if (tidy := _LINE_END.sub("\n", text).strip()) == text:
        return text
    remembering = _Tidied(tidy)
    remembering.verbatim = text
    return remembering


def verbatim(text: str) -> str:
    """A text as its file has it, for a task that gives offsets or keeps the layout."""
    return text.verbatim if isinstance(text, _Tidied) else text


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def require_readable(path: str) -> None:
    """Report a mistyped path at once, without reading anything."""
    if path != STANDARD_INPUT and not os.access(path, os.R_OK):
        cause = "Permission denied" if os.path.exists(path) else "No such file or directory"
        raise _cannot_read(path, cause)


def _cannot_read(name: str, cause: object) -> JaxbartError:
    return JaxbartError(f"Cannot read {name}: {cause}. Check the path and the file.")


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """The file, or standard input for `-`: seekable, and unpacked if it is gzipped."""
    try:
        with ExitStack() as stack:
            is_piped = path == STANDARD_INPUT
            raw: Any = sys.stdin.buffer if is_piped else stack.enter_context(open(path, "rb"))
            if is_piped or not raw.seekable():
                pipe, raw = raw, stack.enter_context(temporary_file())
                with writing_temporary_file():
                    shutil.copyfileobj(pipe, raw)
                    raw.flush()
            if first_bytes(raw).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw, mode="rb"))
            yield raw
    except (OSError, EOFError, zlib.error) as error:
        raise _cannot_read(display_name(path), getattr(error, "strerror", None) or error) from None


def first_bytes(raw: IO[bytes]) -> bytes:
    """The start of a file, which is left at its start."""
    raw.seek(0)
    head = raw.read(4096)
    raw.seek(0)
    return head


@contextmanager
def as_text(
    raw: IO[bytes], name: str, encoding: str | None = None, *, keeps_line_ends: bool = False
) -> Iterator[IO[str]]:
    """Without an `encoding`, it is UTF-8, UTF-16 or UTF-32. By default `\\n` ends every line."""
    head = first_bytes(raw)
    detected = json.detect_encoding(head)  # By its byte-order mark or its first zero bytes.
    is_binary = not encoding and detected == "utf-8" and head.count(0) > len(head) / 50
    encoding = encoding or detected
    if is_binary or head.startswith(_DOCUMENT_SIGNATURES):
        raise JaxbartError(
            f"{name} is not plain text; save it as text, JSONL, CSV or .xlsx, or give --encoding."
        )
    try:
        file = io.TextIOWrapper(raw, encoding, newline="" if keeps_line_ends else None)
    except LookupError:
        raise JaxbartError(
            f"There is no encoding {encoding!r}; give --encoding one such as utf-8 or cp1252."
        ) from None
    try:
        with file:
            yield file
    except UnicodeError as error:
        raise JaxbartError(
            f"{name} is not {encoding.removesuffix('-sig')} text ({_fault(error)}); save it as "
            "UTF-8, or name its encoding, as with --encoding cp1252."
        ) from None


def _fault(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    return f"{error.reason} in {error.object[max(error.start - 20, 0) : error.end + 10]!r}"


def whole_text(file: IO[str], name: str) -> str:
    return tidied(_within_limit(file.read(LARGEST_ROW + 1), name).removeprefix("\ufeff"))


def limited_lines(file: IO[str], name: str) -> Iterator[str]:
    """Each line. One that is too long is refused before all of it is in memory."""
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        yield _within_limit(line, f"{name}, line {number}")


def numbered_lines(file: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(limited_lines(file, name), 1):
        # Files joined with `cat` carry byte-order marks in the middle.
        if line := tidied(line.removeprefix("\ufeff").rstrip("\r\n")):
            yield number, line


def running_lines(file: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """As `numbered_lines`, but verbatim they join to give the text, with its blank lines."""
    held, blank = None, list[str]()
    for number, line in enumerate(limited_lines(file, name), 1):
        line = _LINE_END.sub("\n", line.removeprefix("\ufeff"))
        if text := line.rstrip():
            if held:
                yield held[0], tidied(held[1])
            held, blank = (number, "".join([*blank, text])), []
        blank.append(line[len(text) :])
    if held:
        yield held[0], tidied("".join([held[1], *blank]))


def read_text(path: str, encoding: str | None = None) -> str:
    name = display_name(path)
    with open_bytes(path) as raw, as_text(raw, name, encoding) as file:
        return whole_text(file, name)


def read_lines(path: str, encoding: str | None = None) -> list[str]:
    """A small file's lines that are not blank, without the white space around them."""
    name = display_name(path)
    with open_bytes(path) as raw, as_text(raw, name, encoding) as file:
        if lines := [str(line) for _, line in numbered_lines(file, name)]:
            return lines
    raise JaxbartError(f"{name} is empty; give it an entry on each line.")


def first_line(file: IO[str], name: str) -> str:
    """The first line that is not blank, of a file that is left at its start."""
    line = next((line for _, line in numbered_lines(file, name)), "")
    file.seek(0)
    return line


def _within_limit(text: str, place: str) -> str:
    if len(text) > LARGEST_ROW:
        raise JaxbartError(f"{place} has over {LARGEST_ROW:,} characters; split it up.")
    return text
