"""Open a user's file or pipe, whatever its encoding, line ends or compression."""

import gzip
import io
import os
import shutil
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from jaxbart.errors import JaxbartError
from jaxbart.files.rows import LARGEST_ROW
from jaxbart.storage import temporary_file, writing_temporary_file

STANDARD_INPUT = "-"
_CHUNK = 1 << 20
_LEAST_CONFIDENCE = 0.15  # A sentence of Polish or Turkish gets about 0.2 from chardet.
_DOCUMENT_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"{\\rtf")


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
def open_text(path: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """`open_bytes`, as text."""
    with open_bytes(path) as raw, as_text(raw, display_name(path), encoding) as file:
        yield file


@contextmanager
def as_text(raw: IO[bytes], name: str, encoding: str | None) -> Iterator[IO[str]]:
    """Text with `\\n` ending every line. Without an `encoding`, it is UTF-8 or else a guess."""
    if first_bytes(raw).startswith(_DOCUMENT_SIGNATURES):
        raise JaxbartError(f"{name} is not plain text; save it as text, JSONL or CSV.")
    if encoding is None:
        sample = _sample_unless_utf8(raw, name)
        encoding = _guess_encoding(sample, name) if sample else "utf-8-sig"
        raw.seek(0)
    try:
        file = io.TextIOWrapper(raw, encoding)
    except LookupError:
        raise JaxbartError(
            f"There is no encoding {encoding!r}; give --encoding one such as utf-8 or cp1252."
        ) from None
    try:
        with file:
            yield file
    except UnicodeError as error:
        raise JaxbartError(
            f"{name} is not {encoding} text ({getattr(error, 'reason', error)}); "
            "name its encoding with --encoding, or save it as UTF-8."
        ) from None


def _sample_unless_utf8(raw: IO[bytes], name: str) -> bytes:
    """Bytes from the first line that is not UTF-8 text onwards; none if there is no such line."""
    if 0 in (head := first_bytes(raw)):
        return head
    lines, is_ascii = 0, True
    while chunk := raw.read(_CHUNK) + raw.readline(4 * LARGEST_ROW):
        try:
            chunk.decode()
        except UnicodeDecodeError as error:
            start = chunk.rfind(b"\n", 0, error.start) + 1
            if is_ascii and chunk[:start].isascii():
                return chunk[start:]
            # Any guess would garble the lines above, which are right as they are.
            line = lines + chunk.count(b"\n", 0, start) + 1
            raise JaxbartError(
                f"{name}, line {line} is not UTF-8, though the lines above it are; "
                "mend it, or name the file's encoding with --encoding."
            ) from None
        lines, is_ascii = lines + chunk.count(b"\n"), is_ascii and chunk.isascii()
    return b""


def _guess_encoding(sample: bytes, name: str) -> str:
    import chardet  # It would slow `--help`.

    guess = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)
    if guess["encoding"] is None:
        raise JaxbartError(
            f"{name} is not plain text; save it as text, JSONL or CSV, or give --encoding."
        )
    # A few accents in English text fit many code pages, and this one is by far the commonest.
    is_unsure = guess["confidence"] < _LEAST_CONFIDENCE
    encoding = "Windows-1252" if is_unsure else guess["encoding"]
    if guess["confidence"] < 1:  # Only a byte-order mark is certain.
        warnings.warn(
            f"{name} is not UTF-8, and is read as {encoding}, which is a guess; "
            "if letters look wrong, give --encoding.",
            stacklevel=1,
        )
    return encoding


def whole_text(file: IO[str], name: str) -> str:
    return _within_limit(file.read(LARGEST_ROW + 1), name).removeprefix("\ufeff").strip()


def numbered_lines(file: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        # Files joined with `cat` carry byte-order marks in the middle.
        if line := _within_limit(line, f"{name}, line {number}").removeprefix("\ufeff").strip():
            yield number, line


def first_line(file: IO[str], name: str) -> str:
    """The first line that is not blank, of a file that is left at its start."""
    line = next((line for _, line in numbered_lines(file, name)), "")
    file.seek(0)
    return line


def _within_limit(text: str, place: str) -> str:
    if len(text) > LARGEST_ROW:
        raise JaxbartError(f"{place} has over {LARGEST_ROW:,} characters; split it up.")
    return text
