"""The journal beside an output file, which lets a job resume after a kill or after a row is fixed.

Its first line describes the job. Each later line stands for one row of the output.
"""

import itertools
import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxbart.storage import VERSION_KEY, check_version, whole_or_absent

FORMAT_VERSION = 2
_FORMER_DEFAULTS = {"embed": {"pooling": "mean", "normalize": False, "long": "error"}}


class OutputEdited(Exception):
    """The output file is not what its journal says."""


class InputsChanged(Exception):
    """A finished row is no longer among the inputs, or has moved."""


class Entry(NamedTuple):
    size: int  # Of the row in the output, in bytes.
    checksum: int
    failed: bool
    input_key: str  # A digest of the row's input. Format 1 has none.
    offset: int = 0  # Where the row starts in the output; not stored.

    @staticmethod
    def of(row: bytes, failed: bool, input_key: str) -> "Entry":
        return Entry(len(row), zlib.crc32(row), failed, input_key)

    def line(self) -> str:
        return f"{self.size} {self.checksum} {self.failed:d} {self.input_key}\n"


def read_header(journal: Path) -> dict[str, Any]:
    with open(journal) as file:
        header = json.loads(file.readline())
    check_version(header, FORMAT_VERSION, journal)
    return header


def inherited_settings(header: dict[str, Any]) -> dict[str, Any]:
    """Those that an earlier release recorded without being given them. Its jobs keep them."""
    former = _FORMER_DEFAULTS.get(header.get("command", ""), {})
    return {name: value for name, value in former.items() if header.get(name) == value}


def read_entries(journal: Path, output: Path) -> Iterator[Entry]:
    """The rows that are whole in both files, either of which a kill may have cut short."""
    with open(journal) as lines, open(output, "rb") as rows:
        lines.readline()
        for line in itertools.takewhile(lambda line: line.endswith("\n"), lines):
            words, offset = line.split(), rows.tell()
            size, checksum, failed = map(int, words[:3])
            if zlib.crc32(row := rows.read(size)) != checksum:
                if len(row) < size and not row.endswith(b"\n"):
                    return
                raise OutputEdited
            yield Entry(size, checksum, bool(failed), "".join(words[3:]), offset)


def write_journal(journal: Path, header: dict[str, Any], entries: Iterable[Entry]) -> None:
    with whole_or_absent(journal) as partial, open(partial, "w") as file:
        file.write(json.dumps(header | {VERSION_KEY: FORMAT_VERSION}) + "\n")
        file.writelines(entry.line() for entry in entries)


def align(entries: Iterable[Entry], input_keys: Iterable[str]) -> Iterator[Entry | None]:
    """For each current input, the entry that already answers it, or None.

    Rows that failed may since have been fixed, split or removed, and rows may have been added
    at the end. Any other change raises InputsChanged. With `b` failed and then fixed to `B`:

        entries   a  b     c
        inputs    a  B     c  d
        result    a  None  c  None
    """
    entries = iter(entries)
    failures, success = _up_to_success(entries)
    may_differ = bool(failures)
    for key in input_keys:
        if failures and failures[0].input_key == key:
            yield failures.popleft()
        elif success and success.input_key == key:
            yield success
            failures, success = _up_to_success(entries)
            may_differ = bool(failures)
        elif may_differ or success is None:
            failures.clear()  # Those that still fail will fail again.
            yield None
        else:
            raise InputsChanged
    if success:
        raise InputsChanged


def _up_to_success(entries: Iterator[Entry]) -> tuple[deque[Entry], Entry | None]:
    failures = deque[Entry]()
    for entry in entries:
        if not entry.failed:
            return failures, entry
        failures.append(entry)
    return failures, None
