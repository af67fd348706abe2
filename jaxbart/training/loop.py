"""The one training loop, for every task."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import jax

from jaxbart.errors import JaxbartError
from jaxbart.hub.checkpoint import write_checkpoint
from jaxbart.recipe import Recipe
from jaxbart.training.checkpoints import Checkpoints
from jaxbart.training.logs import Logs, Metrics
from jaxbart.training.result import model_from
from jaxbart.training.run import Run
from jaxbart.training.sharding import join_processes
from jaxbart.training.trainer import Trainer


def train(recipe: Recipe, on_step: Callable[[Metrics], None] | None = None) -> Path:
    """Begin the run in `recipe.out`, or resume it. Returns the folder of the trained model.

    `on_step` is given each line of metrics.jsonl.
    """
    join_processes(recipe)
    run, leads, began = Run(recipe.out or ""), jax.process_index() == 0, time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(run.opened(recipe, leads=leads))
        if run.model.exists():
            return run.model
        checkpoints = stack.enter_context(Checkpoints(run.checkpoints, recipe.keep))
        trainer = Trainer(recipe, run, checkpoints)
        done = int(trainer.state.step)
        logs = stack.enter_context(Logs(run.folder, done)) if leads else None
        began -= logs.seconds if logs else 0

        for metrics in _steps(trainer, recipe, done):
            is_checkpoint = _is_checkpoint(recipe, metrics["step"])
            metrics |= trainer.validate() if is_checkpoint else {}
            _check_finite(metrics, checkpoints)
            metrics["seconds"] = round(time.monotonic() - began, 2)
            if logs:
                logs.write(metrics)
                if is_checkpoint:
                    logs.plot()
            if is_checkpoint:
                checkpoints.save(trainer.state, trainer.data_position, metrics.get("valid_loss"))
            if on_step and leads:
                on_step(metrics)

        del trainer  # Its memory is needed for the result.
        model = model_from(run, recipe, checkpoints)
        if leads:
            write_checkpoint(run.model, model)
    return run.model


def _is_checkpoint(recipe: Recipe, step: int) -> bool:
    return step % recipe.checkpoint_every == 0 or step == recipe.steps


def _steps(trainer: Trainer, recipe: Recipe, done: int) -> Iterator[Metrics]:
    """Each step's metrics. The next step is under way meanwhile, except at a checkpoint."""
    pending: list[tuple[int, dict[str, jax.Array]]] = []
    for step in range(done + 1, recipe.steps + 1):
        pending.append((step, trainer.step() | {"learning_rate": trainer.schedule(step - 1)}))
        while len(pending) > (0 if _is_checkpoint(recipe, step) else 1):
            number, found = pending.pop(0)
            first = {"step": number, "loss": None}
            yield first | {name: float(value) for name, value in found.items()}


def _check_finite(metrics: Metrics, checkpoints: Checkpoints) -> None:
    for name in ("loss", "grad_norm", "valid_loss"):
        if not math.isfinite(metrics.get(name, 0)):
            kept = checkpoints.steps
            saved = f"The checkpoint of step {kept[-1]} is kept." if kept else "Nothing was saved."
            raise JaxbartError(
                f"Training stopped: at step {metrics['step']}, {name} is {metrics[name]}, not "
                f"finite. {saved} Begin a new run with a lower learning_rate or more warmup_steps."
            )
