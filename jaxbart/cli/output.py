"""Where a job's results go: standard output, or a file that a killed job can go on with."""

import itertools
import json
import os
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from jaxbart.errors import JaxbartError
from jaxbart.storage import VERSION_KEY, cannot_write, check_version, only_writer, whole_or_absent

FORMAT_VERSION = 1


class Output:
    """Standard output."""

    done = failed = 0  # Rows of earlier runs.

    def write(self, text: str, *, failed: bool) -> None:
        print(text, flush=True)


class OutputFile(Output):
    """A journal beside the file names the job, then has each row's size, checksum and failure.

    A row counts once it is in the journal, so anything after the last entry is written again.
    """

    def __init__(self, path: Path, job: dict[str, Any], stack: ExitStack) -> None:
        self._path, self._journal = path, path.with_name(f".{path.name}.job")
        self._header = json.dumps({VERSION_KEY: FORMAT_VERSION} | job)
        self._size, self._journal_size, self._is_open = 0, 0, False
        if not path.parent.is_dir():
            raise JaxbartError(f"There is no folder {path.parent}; create it, or change --output.")
        if path.exists() and not path.is_file():
            raise JaxbartError(f"{path} is not a file; give --output a file's name.")
        stack.enter_context(only_writer(path.with_name(f".{path.name}.lock"), path))
        if path.exists() and path.stat().st_size:
            self._resume(job)

    def write(self, text: str, *, failed: bool) -> None:
        row = f"{text}\n".encode()
        try:
            if not self._is_open:
                self._open()
            with open(self._path, "ab") as file:
                file.write(row)
                file.flush()
                os.fsync(file.fileno())
            with open(self._journal, "a") as journal:
                print(len(row), zlib.crc32(row), int(failed), file=journal)
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def _resume(self, job: dict[str, Any]) -> None:
        remedy = "delete it, or choose another --output"
        try:
            with open(self._journal) as journal, open(self._path, "rb") as file:
                begun, self._journal_size = json.loads(line := journal.readline()), len(line)
                check_version(begun, FORMAT_VERSION, self._journal)
                is_intact = self._count_rows(journal, file)
        except JaxbartError:
            raise
        except (OSError, ValueError, AttributeError):
            raise JaxbartError(f"{self._path} exists and is no job to resume; {remedy}.") from None
        if not is_intact:
            raise JaxbartError(f"{self._path} was changed after it was written; {remedy}.")
        if changed := sorted(
            x for x in job.keys() | begun.keys() - {VERSION_KEY} if job.get(x) != begun.get(x)
        ):
            raise JaxbartError(
                f"{self._path} was begun with other {' and '.join(changed)}; {remedy}."
            )

    def _count_rows(self, journal: IO[str], file: IO[bytes]) -> bool:
        """False if the file is not what the journal says, unless it only stops short."""
        for line in itertools.takewhile(lambda line: line.endswith("\n"), journal):
            size, checksum, failed = map(int, line.split())
            if zlib.crc32(row := file.read(size)) != checksum:
                return len(row) < size and not row.endswith(b"\n")
            self.done, self.failed = self.done + 1, self.failed + failed
            self._size, self._journal_size = self._size + size, self._journal_size + len(line)
        return True

    def _open(self) -> None:
        if self.done:
            os.truncate(self._journal, self._journal_size)
        else:
            with whole_or_absent(self._journal) as partial:
                partial.write_text(self._header + "\n")
        self._path.touch()
        os.truncate(self._path, self._size)
        self._is_open = True
