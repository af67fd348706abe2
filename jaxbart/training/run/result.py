"""A run's trained model, from one of its checkpoints or from their average."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxbart.errors import JaxbartError
from jaxbart.hub.adapter_export import write_adapter
from jaxbart.hub.adapters import ADAPTER_CONFIG
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.training.own_code import OwnCode
from jaxbart.training.run.checkpoints import Checkpoints
from jaxbart.training.run.folder import Run
from jaxbart.training.run.history import best_step, latest_steps, read_validations
from jaxbart.training.run.opening import check_module
from jaxbart.training.run.prepared import Prepared
from jaxbart.training.sharding import gathered, on_host
from jaxbart.training.step.trainable import merged, split_weights


def trained_model(run: Run, step: int | None = None, module: Any = None) -> Checkpoint:
    """The weights at `step`, or those that the recipe's `final` names, with any adapters merged.

    For the run of a `module`, they are in a copy of it. It may be a function of the config.
    """
    recipe = run.recipe()
    if "module" in run.described() and module is None:
        raise JaxbartError(
            f"{run.folder} holds the run of a Flax module, which only its own code can build; "
            "name that with --module FILE.py:FUNCTION."
        )
    if "module" not in run.described() and module is not None:
        raise JaxbartError(f"{run.folder} holds a run without a module; leave out --module.")
    if OwnCode(module).builds_module:
        module = Prepared(run.prepared).build_module(recipe, module)
        check_module(run, module)
    with Checkpoints(run.checkpoints) as checkpoints, on_host():
        steps = _chosen_steps(run, checkpoints.steps, step)
        start = Prepared(run.prepared).start(recipe, module)
        like, frozen = split_weights(recipe, start.params)
        found = (checkpoints.restore_params(each, like) for each in steps)
        if recipe.lora_rank:  # Merge first: the mean of up · down is not mean(up) · mean(down).
            found, frozen = map(merged, found, [frozen] * len(steps)), None  # type: ignore[assignment]
        total = next(found)
        for params in found:
            total = jax.tree.map(lambda a, b: a + b, total, params)
        return replace(start, params=merged(jax.tree.map(lambda x: x / len(steps), total), frozen))


def export_adapter(run: Run, step: int | None, folder: Path) -> None:
    """Write a LoRA run's updates alone. An average of checkpoints has the sum of their ranks."""
    recipe = run.recipe()
    if not (recipe.lora_rank and recipe.model):
        raise JaxbartError(f"{run.folder} was trained without lora_rank; leave out --adapter.")
    with Checkpoints(run.checkpoints) as checkpoints, on_host():
        steps = _chosen_steps(run, checkpoints.steps, step)
        start = Prepared(run.prepared).start(recipe)
        like, _ = split_weights(recipe, start.params)
        base = Path(recipe.model).expanduser()
        if (
            like.keys() & start.params.keys()
            or recipe.keep_layers
            or (base / ADAPTER_CONFIG).exists()
        ):
            raise JaxbartError(
                f"The model of {run.folder} differs from its base by more than one adapter, in its "
                "head, its vocabulary or its layers; leave out --adapter."
            )
        found = [gathered(checkpoints.restore_params(each, like)) for each in steps]
    scale = recipe.lora_alpha / recipe.lora_rank / len(steps)
    updates = {
        f"{name.replace('-', '.')}.weight": [
            (scale * x[name]["up"], x[name]["down"]) for x in found
        ]
        for name in like
    }
    base_name = str(base.resolve()) if base.is_dir() else recipe.model
    write_adapter(folder, start, updates, base_name, recipe.revision)


def _chosen_steps(run: Run, kept: list[int], step: int | None) -> list[int]:
    if not kept:
        raise JaxbartError(f"{run.folder} has no checkpoint yet; let it train for longer.")
    if step not in (None, *kept):
        raise JaxbartError(
            f"{run.folder} has checkpoints for the steps {kept}; choose one of them."
        )
    recipe = run.recipe()
    choices = {
        "last": kept[-1:],
        "best": [best_step(recipe, kept, read_validations(run.folder))],
        "average": latest_steps(recipe, kept),
    }
    return choices[recipe.final] if step is None else [step]
