"""Begin a run in its folder, or check that a recipe resumes or extends the one that is there."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxbart.errors import JaxbartError
from jaxbart.files.records import content_digest
from jaxbart.storage import (
    VERSION_KEY,
    first_difference,
    only_writer,
    read_json_object,
    require_renames,
    write_json,
)
from jaxbart.training.objectives.base import read_options
from jaxbart.training.own_code import OwnCode, code_difference
from jaxbart.training.recipe import Recipe
from jaxbart.training.run.checkpoints import saved_steps
from jaxbart.training.run.folder import FORMAT_VERSION, Run, deciding_settings, flat_settings
from jaxbart.training.run.prepared import Prepared
from jaxbart.training.sharding import on_host
from jaxbart.training.step import modules
from jaxbart.training.step.trainable import split_weights

_LENGTHS = ("steps", "epochs")


@contextmanager
def opened(recipe: Recipe, code: OwnCode) -> Iterator[tuple[Run, OwnCode]]:
    """The run, ready to train, and the code with its module built.

    Only the first process writes, and it holds the folder's lock.
    """
    run, leads = Run(recipe.out or ""), jax.process_index() == 0
    prepared = Prepared(run.prepared)
    asked: dict[str, Any] = {
        VERSION_KEY: FORMAT_VERSION,
        "recipe": deciding_settings(recipe),
        "data": _data_digests(recipe),
    }
    if code.builds_module:
        asked["module"] = {"": getattr(code.module, "__name__", None) or str(code.module)}
    elif code.module is not None:
        asked["module"] = modules.replaced_children(code.module)

    with ExitStack() as stack:
        if leads:
            stack.enter_context(_locked(run))
            require_renames(run.folder)
            if not run.prepared.exists():
                write_json(run.description, asked)
                code = prepared.write(recipe, code)
        while not run.prepared.exists():
            time.sleep(0.2)
        if code.builds_module and "module" in run.described():
            code = replace(code, module=prepared.build_module(recipe, code.module))
        check_module(run, code.module)
        _check_settings(run, recipe, asked["data"])
        _check_code(run, recipe, code)
        if leads:
            _extend(run, recipe)
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("opened")
        yield run, code


def _data_digests(recipe: Recipe) -> dict[str, str]:
    return {
        f"mixture.{name}." * bool(name) + use: content_digest(getattr(x, use), read_options(x))
        for name, x in recipe.parts.items()
        for use in ("train", "valid")
    }


@contextmanager
def _locked(run: Run) -> Iterator[None]:
    is_ours = run.description.exists() and VERSION_KEY in read_json_object(run.description)
    if run.folder.is_file() or not (is_ours or not any(run.folder.glob("[!.]*"))):
        raise JaxbartError(f"{run.folder} exists and is not a run; choose another --out.")
    try:
        with only_writer(run.folder / ".lock", run.folder):
            try:
                yield
            finally:
                if not run.prepared.exists():  # Nothing was begun, so leave nothing behind.
                    run.description.unlink(missing_ok=True)
    finally:
        with suppress(OSError):
            run.folder.rmdir()


def _check_settings(run: Run, recipe: Recipe, digests: dict[str, str]) -> None:
    # Through a recipe, which gives a run from an earlier release the defaults of later settings.
    begun = flat_settings(run.recipe(), run.described()["data"])
    asked, differences = flat_settings(recipe, digests), []
    for name in asked | begun:
        before, now = json.dumps(begun.get(name)), json.dumps(asked.get(name))
        if begun.get(name) != asked.get(name) and name not in _LENGTHS:
            is_data = name.rpartition(".")[2] in ("train", "valid")
            differences.append(
                f"the {name} data has changed" if is_data else _was_and_is(name, before, now)
            )
    if differences:
        raise JaxbartError(
            f"{run.folder} holds a run with other settings: {'; '.join(differences)}. "
            "Restore them to resume it, or choose another --out."
        )


def _check_code(run: Run, recipe: Recipe, code: OwnCode) -> None:
    def trained() -> Any:
        return split_weights(recipe, Prepared(run.prepared).start(recipe, code.module).params)[0]

    with on_host():
        found = code_difference(run.own_code(), code.describe(recipe, trained))
    if found:
        raise JaxbartError(
            f"{run.folder} holds a run with other code: its {_was_and_is(*found)}. Give "
            "training.train the same code to resume it, or choose another out."
        )


def _was_and_is(name: str, before: str, now: str) -> str:
    return f"{name} was {before} and is now {now}"


def check_module(run: Run, module: Any) -> None:
    if "module" not in run.described():
        if module is not None:
            raise JaxbartError(f"{run.folder} holds a run without a module; choose another out.")
        return
    if module is None:
        raise JaxbartError(
            f"{run.folder} holds the run of a Flax module; resume it with "
            "--module FILE.py:FUNCTION, or with training.train(recipe, module=module)."
        )
    begun = Prepared(run.prepared).module_description()
    given = modules.describe(module, run.recipe().freeze)

    def is_of_another_release(path: str) -> bool:
        return path.startswith(("config.", modules.SETTING)) and (path in begun) != (path in given)

    if found := first_difference(begun, given, is_of_another_release):
        raise JaxbartError(
            f"{run.folder} holds the run of another module: {_was_and_is(*found)}. Build the "
            "module as before to resume it, or choose another out."
        )


def _extend(run: Run, recipe: Recipe) -> None:
    """If `recipe` is longer than the run, make it the run's. A finished model is set aside."""
    begun, prepared = run.recipe(), Prepared(run.prepared)
    if (begun.steps, begun.epochs) == (recipe.steps, recipe.epochs):
        return
    before = prepared.steps(replace(recipe, steps=begun.steps, epochs=begun.epochs))
    after = prepared.steps(recipe)
    if after < before:
        raise JaxbartError(
            f"{run.folder} holds a run of {before:,} steps, which cannot become {after:,}; a run "
            "can only be extended. Raise steps or epochs, or choose another --out."
        )
    described, done = run.described(), max(saved_steps(run.checkpoints), default=0)
    if after > before:
        if run.model.exists():
            if not done:
                raise JaxbartError(
                    f"{run.folder} has no checkpoint left to resume from; fine-tune its model/ "
                    "in another --out."
                )
            earlier = run.model.with_name(f"model-{done}")
            shutil.rmtree(run.model) if earlier.exists() else run.model.rename(earlier)
        described = {"first_steps": before} | described | {"extended_at": done}
    changed = {VERSION_KEY: FORMAT_VERSION, "recipe": deciding_settings(recipe)}
    write_json(run.description, described | changed)
