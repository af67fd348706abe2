"""A run's trained model, from one of its checkpoints or from their average."""

from dataclasses import replace
from typing import Any

import jax

from jaxbart.errors import JaxbartError
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint
from jaxbart.recipe import Recipe
from jaxbart.training import lora
from jaxbart.training.checkpoints import Checkpoints
from jaxbart.training.run import Run


def trained_model(run: Run, step: int | None = None) -> Checkpoint:
    """The weights at `step`, or those that the recipe's `final` names, with any adapters merged."""
    recipe = run.recipe()
    if not run.checkpoints.exists():
        raise JaxbartError(f"{run.folder} has no checkpoint yet; let it train for longer.")
    with Checkpoints(run.checkpoints, recipe.keep, read_only=True) as checkpoints:
        return model_from(run, recipe, checkpoints, step)


def model_from(
    run: Run, recipe: Recipe, checkpoints: Checkpoints, step: int | None = None
) -> Checkpoint:
    kept = checkpoints.steps
    if not kept or step not in (None, *kept):
        raise JaxbartError(
            f"{run.folder} has checkpoints for the steps {kept}; choose one of them."
        )
    choices = {
        "last": kept[-1:],
        "best": [checkpoints.best_step or kept[-1]],
        "average": kept[-recipe.keep :],
    }
    steps = choices[recipe.final] if step is None else [step]

    start = read_checkpoint(run.start)
    like, frozen = jax.eval_shape(lambda: trainable(recipe, start)), frozen_part(recipe, start)
    total: Any = None
    for each in steps:
        params = checkpoints.restore_params(each, like)
        params = params if frozen is None else lora.merge(frozen, params)
        total = params if total is None else jax.tree.map(lambda a, b: a + b, total, params)
    return replace(start, params=jax.tree.map(lambda x: x / len(steps), total))


def trainable(recipe: Recipe, start: Checkpoint) -> Any:
    if not recipe.lora_rank:
        return start.params
    return lora.new_adapters(start.params, recipe.lora_rank, jax.random.key(recipe.seed))


def frozen_part(recipe: Recipe, start: Checkpoint) -> lora.Frozen | None:
    if not recipe.lora_rank:
        return None
    return lora.Frozen(start.params, recipe.lora_alpha / recipe.lora_rank)
