"""The command that writes down speech."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxbart.cli import flags as groups
from jaxbart.cli import startup
from jaxbart.cli.display import one_line, progress_bar
from jaxbart.cli.flags import io_flag, task_flags, with_flags
from jaxbart.errors import JaxbartError
from jaxbart.storage import require_unused, whole_or_absent
from jaxbart.tasks.base.arguments import TranscribeArguments
from jaxbart.tasks.speech.transcripts import Transcript

Format = Literal["text", "jsonl", "srt", "vtt"]
_SUFFIXES: dict[Format, str] = {"text": ".txt", "jsonl": ".jsonl", "srt": ".srt", "vtt": ".vtt"}


@with_flags(
    task_flags(TranscribeArguments, "openai/whisper-small"), groups.loading, groups.batching
)
def transcribe(
    files: Annotated[list[str], typer.Argument(help="Audio or video files, of any length.")],
    format: Annotated[Format | None, io_flag("By default from --output's name, or text.")] = None,
    output: Annotated[
        Path | None, io_flag("A file for one recording; or a folder, which gets a file for each.")
    ] = None,
    **flags: Any,
) -> None:
    """Write down speech, as text, JSONL or subtitles."""
    from jaxbart.files.audio import Audio

    named = (x for x, suffix in _SUFFIXES.items() if output and output.suffix.lower() == suffix)
    format = format or next(named, "text")
    paths = _destinations(files, output, format)
    recordings = [Audio.of(file, file) for file in files]
    runtime = startup.load_runtime(flags)

    from jaxbart.tasks.transcribe import Transcriber

    task = Transcriber(runtime, **startup.task_settings(flags))
    with startup.interruptible(), progress_bar() as progress:
        bar = progress.add_task("Transcribing", total=len(files))
        task.on_progress = lambda x: progress.update(bar, description=f"Heard {x / 60:.1f} minutes")
        for file, path, transcript in zip(files, paths, task.run(recordings), strict=True):
            text = _formatted(file, transcript, format)
            progress.live.stop()
            if path:
                with whole_or_absent(path) as partial:
                    partial.write_text(text, "utf-8")
            else:
                sys.stdout.write(text)
                sys.stdout.flush()
            progress.advance(bar)
            progress.start()


def _destinations(files: list[str], output: Path | None, format: Format) -> list[Any]:
    """A path for each file, or None for standard output."""
    is_folder = output is not None and (output.is_dir() or not output.suffix)
    is_shared = not is_folder if output else format in ("srt", "vtt")
    if is_shared and len(files) > 1:
        raise JaxbartError("Each recording needs a file of its own; give a folder as --output.")
    if output is None:
        return [None] * len(files)
    names = (Path(file).stem + _SUFFIXES[format] for file in files)
    paths = [output / name for name in names] if is_folder else [output]
    if len(set(paths)) < len(paths):
        raise JaxbartError("Two of the files have the same name; rename one, or give them apart.")
    for path in paths:
        require_unused(path)
    return paths


def _formatted(file: str, transcript: Transcript, format: Format) -> str:
    if format == "text":
        return one_line(transcript.text) + "\n"
    if format == "jsonl":
        return json.dumps({"file": file} | asdict(transcript), ensure_ascii=False) + "\n"
    return transcript.subtitles(format)
