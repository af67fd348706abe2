"""`train` and `export`. The flags of `train` are the fields of `Recipe`."""

import inspect
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from jaxbart.allocator import reuse_freed_memory
from jaxbart.cli.display import progress_bar
from jaxbart.cli.flags import panel, with_flags
from jaxbart.cli.startup import keep_compiled_programs
from jaxbart.errors import JaxbartError
from jaxbart.files.text import require_readable
from jaxbart.recipe import Recipe, plain_type, read_recipe
from jaxbart.storage import require_unused

_LINES_WITHOUT_TERMINAL = 20


def _recipe_flags() -> Iterator[inspect.Parameter]:
    """Each defaults to None, which leaves the file's value in force."""
    for setting in fields(Recipe):
        kind, default = plain_type(setting.type), setting.default
        kind = list[str] if get_origin(kind) in (Sequence, Mapping) else kind
        shown = " and ".join(default) if isinstance(default, tuple) else default
        help = setting.metadata["help"] + (
            f" Default: {shown}." if shown not in (None, MISSING, "") else ""
        )
        annotation = Annotated[kind | None, panel(setting.metadata["group"])(help)]  # type: ignore[valid-type]
        yield inspect.Parameter(
            setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


@with_flags(_recipe_flags())
def train(
    config: Annotated[str | None, typer.Argument(help="A TOML file of these settings.")] = None,
    **flags: Any,
) -> None:
    """Pretrain or fine-tune a model. The same command again resumes the run."""
    if "architecture" in flags:
        flags["architecture"] = dict(map(_assignment, flags["architecture"]))
    if "noise" in flags:
        flags["noise"] = [name.strip() for names in flags["noise"] for name in names.split(",")]
    recipe = read_recipe(config, flags)
    for path in (*recipe.train, *recipe.valid):
        require_readable(path)
    reuse_freed_memory()

    from jaxbart.training import loop

    keep_compiled_programs()
    with progress_bar() as progress:
        bar = progress.add_task("Preparing", total=recipe.steps)

        def show(metrics: dict[str, Any]) -> None:
            step, every = metrics["step"], max(recipe.steps // _LINES_WITHOUT_TERMINAL, 1)
            progress.update(bar, completed=step, description=f"Loss {metrics['loss']:.3f}")
            if "valid_loss" in metrics or (progress.disable and step % every == 0):
                names = ("loss", "valid_loss", "valid_accuracy")
                figures = ", ".join(f"{x} {metrics[x]:.3f}" for x in names if x in metrics)
                print(
                    f"step {step:,} of {recipe.steps:,}: {figures} ({metrics['seconds']:,.0f} s)",
                    file=sys.stderr,
                )

        folder = loop.train(recipe, show)
    print(folder)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise JaxbartError(f"--architecture takes NAME=VALUE, such as dropout=0.2, not {text!r}.")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value


def export(
    model: Annotated[str, typer.Argument(help="A run's folder, a model's folder or a Hub name.")],
    folder: Annotated[str | None, typer.Argument(help="The new folder.")] = None,
    out: Annotated[str | None, typer.Option(help="The same, as a flag.")] = None,
    step: Annotated[int | None, typer.Option(help="One of a run's checkpoints.")] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub.")
    ] = None,
) -> None:
    """Write a folder that `transformers` loads, with any LoRA adapters merged."""
    if (folder is None) == (out is None):
        raise JaxbartError("Name the new folder once: jaxbart export MODEL FOLDER.")
    destination, is_run = Path(folder or out or ""), Path(model, "run.json").exists()
    require_unused(destination)
    if step is not None and not is_run:
        raise JaxbartError(f"{model} is not a run's folder, so it has no steps; leave out --step.")

    from jaxbart.hub.checkpoint import read_checkpoint, write_checkpoint
    from jaxbart.hub.export import for_transformers

    if is_run:
        from jaxbart.training.result import trained_model
        from jaxbart.training.run import Run

        checkpoint = trained_model(Run(model), step)
    else:
        checkpoint = read_checkpoint(model, revision)
    write_checkpoint(destination, for_transformers(checkpoint))
    print(destination)
