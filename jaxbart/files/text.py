"""Open a user's file as text, whatever its encoding, line ends or compression."""

import codecs
import gzip
import io
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from jaxbart.errors import JaxbartError

STANDARD_INPUT = "-"
_CHUNK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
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
def open_text(path: str) -> Iterator[IO[str]]:
    """The file, or standard input for `-`, seekable and with `\\n` ending every line."""
    name = display_name(path)
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer
            if path != STANDARD_INPUT:
                raw = stack.enter_context(open(path, "rb"))
            if path == STANDARD_INPUT or not raw.seekable():
                pipe, raw = raw, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, raw)
            if _head(raw).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw, mode="rb"))
            encoding = _encoding(raw, name)
            raw.seek(0)
            yield stack.enter_context(io.TextIOWrapper(raw, encoding))
    except (OSError, EOFError, zlib.error) as error:
        raise _cannot_read(name, getattr(error, "strerror", None) or error) from None
    except UnicodeError as error:
        raise JaxbartError(f"{name} has damaged text ({error}); save it as UTF-8.") from None


def _head(raw: IO[bytes]) -> bytes:
    raw.seek(0)
    head = raw.read(4096)
    raw.seek(0)
    return head


def _encoding(raw: IO[bytes], name: str) -> str:
    head = _head(raw)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by its zero bytes, all on one side of each pair.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd or head.startswith(_DOCUMENT_SIGNATURES):
        raise JaxbartError(f"{name} is not plain text; save it as text, JSONL or CSV.")

    decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
    invalid = valid = 0
    while True:
        chunk = raw.read(_CHUNK)
        text = decoder.decode(chunk, final=not chunk)
        decodable = len(text.encode(errors="ignore").decode())
        invalid += len(text) - decodable
        valid += decodable - len(text.encode("ascii", errors="ignore"))
        if not chunk:
            break
    if invalid and valid:
        raise JaxbartError(f"{name} mixes UTF-8 with another encoding; save it as UTF-8.")
    return "cp1252" if invalid else "utf-8"
