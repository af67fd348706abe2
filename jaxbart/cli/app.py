"""The `jaxbart` command. JAX is imported only once there is work, so help and errors are quick."""

import atexit
import gc
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from jaxbart import __version__
from jaxbart.cli import (
    bench,
    compare,
    evaluate,
    generate,
    info,
    notices,
    serve,
    tasks,
    trace,
    train,
    transcribe,
    translate,
)
from jaxbart.errors import JaxbartError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    generate.summarize,
    translate.translate,
    generate.generate,
    transcribe.transcribe,
    tasks.fill_mask,
    tasks.classify,
    tasks.tag,
    tasks.answer,
    tasks.embed,
    tasks.score,
    serve.serve,
    trace.trace,
    info.info,
    bench.bench,
    train.train,
    evaluate.evaluate,
    compare.compare,
    train.export,
):
    app.command(short_help=command.__doc__)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxbart {__version__}")
        raise typer.Exit


@app.callback(help="BART and the Transformer in JAX.")
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    notices.show_log()
    atexit.register(gc.freeze)  # Or Python searches all of JAX's objects for cycles as it exits.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if sys.argv[1:] == ["--help"]:
        app.rich_markup_mode = None  # Rich is slow to import, and this page has no panels to draw.
    try:
        app(prog_name="jaxbart")
    except JaxbartError as error:
        # Print nothing after the error: abandoned work would complain while Python exits.
        logging.disable()
        warnings.simplefilter("ignore")
        sys.unraisablehook = lambda _: None
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(
            "error: Out of memory; lower the batch size or batch_tokens, or reduce the precision."
        )
    except OSError as error:
        # Otherwise Python tries the failed output again as it exits, and complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(f"error: {error}; check the disk's free space and permissions.")
