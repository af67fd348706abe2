"""Run a task over files: check every row, then write results in order as they become ready."""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxbart.cli import startup
from jaxbart.cli.display import as_document, one_line, with_progress
from jaxbart.cli.flags import pop_read_options
from jaxbart.collector import collector_paused
from jaxbart.errors import JaxbartError
from jaxbart.files.inputs import Inputs
from jaxbart.files.json_rows import json_line
from jaxbart.files.output import Output, OutputFile, OutputRow
from jaxbart.files.records import Record, scan_records
from jaxbart.files.rows import Field
from jaxbart.files.text import verbatim
from jaxbart.hub.revisions import asking_ahead
from jaxbart.storage import require_local

if TYPE_CHECKING:
    from jaxbart.tasks.base.task import Task

_ONLY_SPEED = ("batch_size", "drafts")  # A resumed job may change these.


class Shown(NamedTuple):
    """One result, as lines of text and as the fields of a JSON object."""

    lines: list[str]
    fields: dict[str, Any]
    fault: str | None = None  # It makes the row a bad one, though it is written.
    is_document: bool = False  # Its texts keep their line breaks.


class Job(ExitStack):
    """A context manager that reads the files on entry, with no model. A bad row fails no other.

    Args:
        command: the job's name in its journal.
        fields: what to take from each row of `files`.
        flags: those of `JOB_FLAGS`, the model, and the task's settings.
        first_input: goes before each row's values, such as one question for all texts.
        is_verbatim: the task keeps the layout or gives offsets, so its text is not tidied.
        display: any other setting that changes what is written.
    """

    def __init__(
        self,
        command: str,
        files: Sequence[str],
        fields: Sequence[Field],
        flags: dict[str, Any],
        *,
        first_input: str | None = None,
        is_verbatim: bool = False,
        **display: Any,
    ) -> None:
        super().__init__()
        self._files, self._fields, self.flags = files, fields, dict(flags)
        self._options = pop_read_options(self.flags)
        self._common = [] if first_input is None else [first_input]
        self._is_verbatim = is_verbatim
        self.output: str | None = self.flags.pop("output", None)
        require_local(Path(self.output or ""))
        named = "jsonl" if (self.output or "").lower().endswith((".jsonl", ".ndjson")) else "text"
        self.as_jsonl = self.flags.pop("format", named) == "jsonl"
        self._settings = {k: x for k, x in self.flags.items() if k not in _ONLY_SPEED}
        self._settings |= {"command": command, "format": self.as_jsonl, **display}

    def __enter__(self) -> "Job":
        with ExitStack() as stack:
            self._inputs = Inputs(self._scan(), stack, self._common)
            self._inputs.require_a_good_row()
            with collector_paused(objects_last=True):
                named = map(self.flags.get, ("model", "revision", "subfolder"))
                stack.enter_context(asking_ahead(*named))
                importlib.import_module("jaxbart.tasks.base.runtime")
            self._output = self._open(self.output, stack) if self.output else Output(self._inputs)
            self.enter_context(stack.pop_all())
        return self

    @property
    def good_rows_done(self) -> int:
        return self._output.done - self._output.failed

    def run(self, make_task: Callable[..., "Task[Any, Any]"], show: Callable[[Any], Shown]) -> None:
        """Write `show(outcome)` for each row. `make_task` gets the runtime and the settings."""
        done, total, self._failed = self._output.done, self._inputs.count, self._output.failed
        if done:
            print(f"{self.output} already has {done:,} of {total:,} rows.", file=sys.stderr)
        self._output.write(self._results(make_task, show) if done < total else [])
        if self._failed:
            raise JaxbartError(
                f"{self._failed:,} of {total:,} rows failed; the others' results are kept."
                + " Fix them and run this again." * bool(self.output)
            )

    def _scan(self) -> Iterator[Record]:
        for path in self._files:
            yield from scan_records(path, *self._fields, options=self._options)

    def _open(self, path: str, stack: ExitStack) -> OutputFile:
        file = OutputFile(Path(path), self._inputs, self._settings, stack)
        self.flags = file.inherited | self.flags
        is_folder = Path(self.flags["model"]).expanduser().is_dir()
        file.use_model(startup.model_digests(self.flags), is_complete=is_folder)
        return file

    def _results(
        self, make_task: Callable[..., "Task[Any, Any]"], show: Callable[[Any], Shown]
    ) -> Iterator[OutputRow]:
        """Every row is checked at once, and run only as the results are taken."""
        runtime = startup.load_runtime(self.flags)
        self._output.use_code(startup.imported_code_digests(self.flags))
        self.enter_context(startup.interruptible())
        task = make_task(runtime, **startup.task_settings(self.flags))
        prepared = Inputs((self._prepared(task, row) for row in self._output.missing()), self)
        if not self._output.done:
            prepared.require_a_good_row()
        for row in prepared if prepared.faults else ():
            if row.fault:
                print(one_line(f"error: {row.fault}"), file=sys.stderr)
        self._failed += prepared.faults
        outcomes = task.run(row.values[1] for row in prepared if not row.fault)
        answered = ((row, None if row.fault else next(outcomes)) for row in prepared)
        watched = with_progress(answered, "Working", self._inputs.count, self._output.done)
        return (
            self._output_row(row, Shown([""], {"error": row.fault}) if row.fault else show(outcome))
            for row, outcome in watched
        )

    def _prepared(self, task: "Task[Any, Any]", row: Record) -> Record:
        """The row, with its values replaced by its key and the task's prepared input."""
        key, inputs = self._inputs.key(row), (*self._common, *row.values)
        if self._is_verbatim and inputs:
            inputs = (*inputs[:-1], verbatim(inputs[-1]))
        try:
            item = (
                None if row.fault else task.prepare(inputs if inputs[1:] else inputs[0], row.place)
            )
        except JaxbartError as error:
            return row._replace(values=[key, None], fault=str(error))
        return row._replace(values=[key, item])

    def _output_row(self, row: Record, shown: Shown) -> OutputRow:
        if shown.fault:
            self._failed += 1
            print(one_line(f"error: {row.place}: {shown.fault}"), file=sys.stderr)
        if self.as_jsonl:
            text = json_line(({} if row.id is None else {"id": row.id}) | shown.fields)
        else:
            text = "\n".join(map(as_document if shown.is_document else one_line, shown.lines))
        return OutputRow(text, failed=bool(row.fault or shown.fault), input_key=row.values[0])
