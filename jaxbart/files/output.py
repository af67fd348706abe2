"""Where a job's results go: standard output, or a file that a later run can resume."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from jaxbart.errors import JaxbartError
from jaxbart.files.inputs import Inputs
from jaxbart.files.journal import (
    Entry,
    InputsChanged,
    OutputEdited,
    align,
    inherited_settings,
    read_entries,
    read_header,
    write_journal,
)
from jaxbart.files.records import Record
from jaxbart.storage import VERSION_KEY, cannot_write, only_writer, whole_or_absent

_REMEDY = "delete it, or choose another --output"
_MODEL_FILES, _IMPORTS = "model_files", "imports"


class OutputRow(NamedTuple):
    text: str
    failed: bool
    input_key: str


class Output:
    """Standard output."""

    done = failed = 0  # Rows that are kept from earlier runs.

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def missing(self) -> Iterator[Record]:
        """The inputs that have no result yet."""
        return iter(self._inputs)

    def use_code(self, digests: dict[str, str]) -> None:
        """Record the digests of the user's Python modules, unless the job began with others."""

    def write(self, rows: Iterable[OutputRow]) -> None:
        """Take a row for each of `missing`, in order."""
        for row in rows:
            print(row.text, flush=True)


class OutputFile(Output):
    """A row counts once it is in the journal, so anything after the last entry is written again.

    Args:
        path: the file, which is locked until `stack` closes.
        settings: everything that affects the results, apart from the inputs and the model's files.
    """

    def __init__(
        self, path: Path, inputs: Inputs, settings: dict[str, Any], stack: ExitStack
    ) -> None:
        super().__init__(inputs)
        self._path, self._journal = path, path.with_name(f".{path.name}.job")
        self._next_journal = path.with_name(f".{path.name}.job.next")
        self.settings, self._header, self.inherited = settings, dict[str, Any](), dict[str, Any]()
        self._kept_span = 0  # The number of inputs up to the last finished one.
        self._kept_size, self._needs_mending = 0, False
        if not path.parent.is_dir():
            raise JaxbartError(f"There is no folder {path.parent}; create it, or change --output.")
        if path.exists() and not path.is_file():
            raise JaxbartError(f"{path} is not a file; give --output a file's name.")
        stack.enter_context(only_writer(path.with_name(f".{path.name}.lock"), path))
        try:
            if path.exists() and path.stat().st_size:
                self._finish_mending()
                self._resume()
        except JaxbartError:
            raise
        except OutputEdited:
            raise JaxbartError(f"{path} was changed after it was written; {_REMEDY}.") from None
        except (OSError, ValueError, AttributeError):
            raise JaxbartError(f"{path} exists and is no job to resume; {_REMEDY}.") from None

    def use_model(self, digests: dict[str, str], *, is_complete: bool) -> None:
        """Record the digests of the model's files, or refuse if the job began with others.

        A cache holds only requested files, so a missing file counts only if `is_complete`.
        """
        before = self._header.get(_MODEL_FILES, digests)
        names = before.keys() | digests.keys() if is_complete else before.keys() & digests.keys()
        if changed := sorted(name for name in names if before.get(name) != digests.get(name)):
            raise JaxbartError(
                f"{self._path} was begun before the model's {' and '.join(changed[:3])} changed; "
                f"{_REMEDY}."
            )
        imports = {_IMPORTS: self._header[_IMPORTS]} if _IMPORTS in self._header else {}
        header = self.settings | {_MODEL_FILES: before} | imports
        if self._header.get(VERSION_KEY) == 1:
            write_journal(self._journal, header, self._entries())
        self._header = header

    def use_code(self, digests: dict[str, str]) -> None:
        before = self._header.get(_IMPORTS, {})
        if changed := sorted(x for x in before.keys() & digests.keys() if before[x] != digests[x]):
            raise JaxbartError(
                f"{self._path} was begun before {changed[0]}, which --module imports, changed; "
                f"{_REMEDY}."
            )
        self._header |= {_IMPORTS: before | digests} if digests else {}

    def missing(self) -> Iterator[Record]:
        pairs = itertools.zip_longest(self._inputs, self._kept())
        return (record for record, entry in pairs if entry is None)

    def write(self, rows: Iterable[OutputRow]) -> None:
        encoded = map(_encoded, rows)
        try:
            if self._needs_mending:
                self._mend(encoded)
            elif self.done < self._inputs.count:
                write_journal(self._journal, self._header, filter(None, self._kept()))
                self._path.touch()
                os.truncate(self._path, self._kept_size)
            for row, entry in encoded:
                with open(self._path, "ab") as file:
                    file.write(row)
                    file.flush()
                    os.fsync(file.fileno())
                with open(self._journal, "a") as journal:
                    journal.write(entry.line())
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def _resume(self) -> None:
        header = self._header = read_header(self._journal)
        self.inherited = inherited_settings(header)
        self.settings = self.inherited | self.settings
        names = self.settings.keys() | header.keys()
        names -= {VERSION_KEY, _MODEL_FILES, _IMPORTS, "inputs"}
        changed = {name for name in names if self.settings.get(name) != header.get(name)}
        try:
            if header.get(VERSION_KEY) == 1 and header.get("inputs") != self._inputs.digest():
                raise InputsChanged
            self._count_kept()
        except InputsChanged:
            changed.add("inputs")
        if changed:
            differences = " and ".join(sorted(changed))
            raise JaxbartError(f"{self._path} was begun with other {differences}; {_REMEDY}.")

    def _count_kept(self) -> None:
        for number, entry in enumerate(align(self._entries(), self._inputs.keys()), 1):
            if entry:
                self.done, self.failed = self.done + 1, self.failed + entry.failed
                self._kept_span, self._kept_size = number, self._kept_size + entry.size
        self._needs_mending = not self._kept_span == self.done == sum(1 for _ in self._entries())

    def _entries(self) -> Iterator[Entry]:
        entries = read_entries(self._journal, self._path)
        if self._header.get(VERSION_KEY) != 1:
            return entries
        # Format 1 has one digest for all inputs. It matched, so no input has moved.
        pairs = zip(entries, self._inputs.keys(), strict=False)
        return (entry._replace(input_key=key) for entry, key in pairs)

    def _kept(self) -> Iterator[Entry | None]:
        return itertools.islice(align(self._entries(), self._inputs.keys()), self._kept_span)

    def _mend(self, new_rows: Iterator[tuple[bytes, Entry]]) -> None:
        """Write the file again, with new rows in the place of those that failed."""

        def copy(partial: Path) -> Iterator[Entry]:
            with open(self._path, "rb") as old, open(partial, "wb") as new:
                for entry in self._kept():
                    if entry:
                        old.seek(entry.offset)
                    row, entry = (old.read(entry.size), entry) if entry else next(new_rows)
                    new.write(row)
                    yield entry
                new.flush()
                os.fsync(new.fileno())

        with whole_or_absent(self._path) as partial:
            write_journal(self._next_journal, self._header, copy(partial))
        self._next_journal.replace(self._journal)

    def _finish_mending(self) -> None:
        """Two files cannot be renamed at once, and a kill may have come between them."""
        if self._next_journal.exists():
            with suppress(OutputEdited):
                size = sum(entry.size for entry in read_entries(self._next_journal, self._path))
                if size == self._path.stat().st_size:
                    self._next_journal.replace(self._journal)
            self._next_journal.unlink(missing_ok=True)


def _encoded(row: OutputRow) -> tuple[bytes, Entry]:
    content = f"{row.text}\n".encode()
    return content, Entry.of(content, row.failed, row.input_key)
