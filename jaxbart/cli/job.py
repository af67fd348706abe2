"""Run a task over files: check every row, then write results in order as they become ready."""

import hashlib
import itertools
import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxbart.cli import startup
from jaxbart.cli.display import one_line, with_progress
from jaxbart.cli.flags import pop_read_options
from jaxbart.cli.output import Output, OutputFile
from jaxbart.errors import JaxbartError
from jaxbart.files.records import Record, scan_records
from jaxbart.files.rows import Field

if TYPE_CHECKING:
    from jaxbart.tasks.task import Task

_ONLY_SPEED = ("batch_size", "drafts")  # A resumed job may change these.


class Shown(NamedTuple):
    lines: list[str]
    fields: dict[str, Any]


class _Spool:
    """Rows run through once and kept in a nameless temporary file, so that memory does not grow."""

    def __init__(self, rows: Iterable[Record], stack: ExitStack) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.count = self.faults = 0
        for row in rows:
            pickle.dump(row, self._file)
            self.count, self.faults = self.count + 1, self.faults + bool(row.fault)

    def __iter__(self) -> Iterator[Record]:
        place = 0
        for _ in range(self.count):
            self._file.seek(place)
            row, place = pickle.load(self._file), self._file.tell()
            yield row

    def require_a_good_row(self) -> None:
        if self.count and self.faults == self.count:
            others = f" No other row is usable either, of {self.count:,}." * (self.count > 1)
            raise JaxbartError(f"{next(iter(self)).fault}{others}")


class Job(ExitStack):
    """Entering it reads the files, which needs no model. A bad row fails alone."""

    def __init__(
        self,
        command: str,
        files: Sequence[str],
        fields: Sequence[Field],
        flags: dict[str, Any],
        *,
        first_input: str | None = None,
        **display: Any,
    ) -> None:
        super().__init__()
        self._files, self._fields, self._flags = files, fields, dict(flags)
        self._reading = pop_read_options(self._flags)
        self._given = [] if first_input is None else [first_input]
        self.output: str | None = self._flags.pop("output", None)
        named = "jsonl" if (self.output or "").lower().endswith((".jsonl", ".ndjson")) else "text"
        self.as_jsonl = self._flags.pop("format", named) == "jsonl"
        self._identity = {k: x for k, x in self._flags.items() if k not in _ONLY_SPEED}
        self._identity |= {"command": command, "format": self.as_jsonl, **display}

    def __enter__(self) -> "Job":
        with ExitStack() as stack:
            self._rows = _Spool(
                (
                    x
                    for path in self._files
                    for x in scan_records(path, *self._fields, options=self._reading)
                ),
                stack,
            )
            self._rows.require_a_good_row()
            self._output = Output()
            if self.output:
                self._output = OutputFile(
                    Path(self.output), self._identity | {"inputs": self._digest()}, stack
                )
            self.enter_context(stack.pop_all())
        return self

    @property
    def good_rows_done(self) -> int:
        return self._output.done - self._output.failed

    def run(self, make_task: Callable[..., "Task[Any, Any]"], show: Callable[[Any], Shown]) -> None:
        done, total, failed = self._output.done, self._rows.count, self._output.failed
        if done:
            print(f"{self.output} already has {done:,} of {total:,} rows.", file=sys.stderr)
        if done < total:
            task = make_task(
                startup.load_runtime(self._flags), **startup.task_settings(self._flags)
            )
            rows = _Spool(
                (self._prepared(task, x) for x in itertools.islice(self._rows, done, None)), self
            )
            if not done:
                rows.require_a_good_row()
            for row in rows if rows.faults else ():
                if row.fault:
                    print(one_line(f"error: {row.fault}"), file=sys.stderr)
            outcomes = task.run(row.values[0] for row in rows if not row.fault)
            answered = ((row, None if row.fault else next(outcomes)) for row in rows)
            for row, outcome in with_progress(answered, "Working", total, done):
                self._write(row, Shown([""], {"error": row.fault}) if row.fault else show(outcome))
            failed += rows.faults
        if failed:
            raise JaxbartError(
                f"{failed:,} of {total:,} rows failed; the others' results are kept."
            )

    def _prepared(self, task: "Task[Any, Any]", row: Record) -> Record:
        if row.fault:
            return row
        inputs = (*self._given, *row.values)
        try:
            return row._replace(
                values=[task.prepare(inputs if inputs[1:] else inputs[0], row.place)]
            )
        except JaxbartError as error:
            return row._replace(fault=str(error))

    def _write(self, row: Record, shown: Shown) -> None:
        if self.as_jsonl:
            text = json.dumps(({} if row.id is None else {"id": row.id}) | shown.fields)
        else:
            text = "\n".join(map(one_line, shown.lines))
        self._output.write(text, failed=bool(row.fault))

    def _digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self._given).encode())
        for row in self._rows:
            digest.update(json.dumps([row.id, row.values]).encode())
        return digest.hexdigest()
