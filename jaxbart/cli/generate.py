"""`summarize` and `generate`, and how any generated text is shown."""

import warnings
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from jaxbart.cli import flags as groups
from jaxbart.cli.display import print_stream
from jaxbart.cli.flags import (
    JOB_FLAGS,
    AnyLong,
    Files,
    ModelName,
    TaskName,
    TextField,
    io_flag,
    task_flag,
    with_flags,
)
from jaxbart.cli.job import Job, Shown
from jaxbart.errors import JaxbartError
from jaxbart.files.rows import field_or_default

if TYPE_CHECKING:
    from jaxbart.tasks.base.task import Task
    from jaxbart.tasks.generating.results import Result

BART_CNN = "facebook/bart-large-cnn"


def _generating(
    field: TextField = None,
    log_probs: Annotated[bool, io_flag("Add each token's log-probability to JSONL.")] = False,
    stream: Annotated[bool, io_flag("Print text as it is generated; one beam.")] = False,
    model: ModelName = BART_CNN,
) -> None: ...


def _merging(
    merge: Annotated[
        Literal["join", "summary"] | None,
        task_flag(
            "For a text read in parts: join their summaries, or summarise them into one, which is "
            "the default if you give a maximum length."
        ),
    ] = None,
) -> None: ...


@with_flags(_generating, _merging, *JOB_FLAGS, groups.aligning, groups.decoding)
def summarize(files: Files, long: AnyLong = "chunk", **flags: Any) -> None:
    """Summarise texts of any length, with the checkpoint's settings for summaries."""
    _generate(files, long=long, task="summarization", **flags)


@with_flags(_generating, *JOB_FLAGS, groups.aligning, groups.decoding)
def generate(files: Files, long: AnyLong = "error", task: TaskName = None, **flags: Any) -> None:
    """Translate, rewrite or continue texts, with the model's general decoding settings."""
    _generate(files, long=long, task=task, **flags)


def _generate(
    files: list[str], log_probs: bool, stream: bool, field: str | None = None, **flags: Any
) -> None:
    is_document = (flags["task"] or "").startswith("translation") and flags["long"] == "chunk"
    fields, is_verbatim = [field_or_default(field, "text")], is_document or bool(flags.get("align"))
    job = Job("generate", files, fields, flags, is_verbatim=is_verbatim, log_probs=log_probs)
    if stream and (job.as_jsonl or job.output):
        raise JaxbartError("--stream prints plain text; leave out --format jsonl and --output.")
    if log_probs and not job.as_jsonl:
        raise JaxbartError("--log-probs needs --format jsonl.")
    with job:
        from jaxbart.tasks.generating.dispatch import generation_task, streaming_task

        if stream:
            with _LengthWarning(job) as warning:
                job.run(streaming_task, partial(_print_pieces, warning))
        else:
            run_generation(job, generation_task, log_probs=log_probs, keep_lines=is_document)


def run_generation(
    job: Job,
    make_task: Callable[..., "Task[Any, Result]"],
    *,
    log_probs: bool = False,
    keep_lines: bool = False,
) -> None:
    """Run a job that has been entered, and whose outcomes are `Result`s.

    Args:
        make_task: gets the runtime, the job's settings and `first_number`.
        log_probs: add each token's to JSONL.
        keep_lines: in text format, print a result's line breaks, as a document needs.
    """
    if job.flags.get("align") and not job.as_jsonl:
        raise JaxbartError("--align needs --format jsonl.")

    def show(result: "Result") -> Shown:
        for each in (results := (result, *result.alternatives)):
            warning.check(each)
        texts, fields = [x.text for x in results], _fields(result, log_probs)
        return Shown(texts, fields, _fault(result), is_document=keep_lines)

    with _LengthWarning(job) as warning, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* left untranslated")  # The row's error says so.
        job.run(partial(make_task, first_number=job.good_rows_done), show)


class _LengthWarning:
    """Text format has no `finish_reason`, so say at the end if a default limit cut outputs."""

    def __init__(self, job: Job) -> None:
        self._is_due = not (job.as_jsonl or job.flags.keys() & {"max_length", "max_new_tokens"})
        self._cut = 0

    def __enter__(self) -> "_LengthWarning":
        return self

    def check(self, result: "Result") -> None:
        self._cut += result.finish_reason == "length"

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._is_due and self._cut and error in (None, JaxbartError):
            outputs = "An output was" if self._cut == 1 else f"{self._cut:,} outputs were"
            message = f"{outputs} cut at the default length; allow more with --max-new-tokens."
            warnings.warn(message, stacklevel=1)


def _print_pieces(warning: _LengthWarning, pieces: Generator[str, None, "Result"]) -> Shown:
    results: list[Result] = []

    def keeping_result() -> Iterator[str]:
        results.append((yield from pieces))

    print_stream(keeping_result())
    warning.check(results[0])
    return Shown([""], {}, _fault(results[0]))


def _fault(result: "Result") -> str | None:
    if not (left := result.untranslated):
        return None
    subject = "a sentence was" if len(left) == 1 else f"{len(left):,} sentences were"
    return f"{subject} left untranslated, beginning with {left[0][:60]!r}; reword or translate it."


def _fields(result: "Result", log_probs: bool) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("text", "tokens", "score", "finish_reason")}
    if log_probs:
        fields["log_probs"] = result.log_probs
    if result.alternatives:
        fields["alternatives"] = [_fields(other, log_probs) for other in result.alternatives]
    if result.untranslated:
        fields["untranslated"] = result.untranslated
    if result.alignment:
        fields["alignment"] = [link._asdict() for link in result.alignment]
    if result.parts:
        fields["parts"] = [part.text for part in result.parts]
    return fields
