"""A run's compiled steps, with its data and its state on the devices."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxbart.config import DROPOUTS, Config
from jaxbart.host import require_memory
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, require_tokenizer
from jaxbart.recipe import Recipe
from jaxbart.training import pipeline
from jaxbart.training.checkpoints import Checkpoints
from jaxbart.training.corpus import Corpus
from jaxbart.training.objectives import OBJECTIVES
from jaxbart.training.optimizers import optimizer_for, schedule_for
from jaxbart.training.result import frozen_part, trainable
from jaxbart.training.run import Run
from jaxbart.training.sharding import Placement
from jaxbart.training.steps import eval_step, train_step


class Trainer:
    """Resumes from the latest of `checkpoints`, if there is one."""

    def __init__(self, recipe: Recipe, run: Run, checkpoints: Checkpoints) -> None:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            start = read_checkpoint(run.start)
            params = trainable(recipe, start)
        # A family's config.json may have one key for several dropout rates.
        rates = {name: rate for name, rate in recipe.architecture.items() if name in DROPOUTS}
        config = replace(start.settings.config, **rates)
        self._recipe, self._placement = recipe, Placement(full=recipe.sharding == "full")
        tokens_per_pass = self._open_data(run, start)
        self._check_memory(params, config, tokens_per_pass)

        schedule = schedule_for(recipe, config)
        self.schedule, optimizer = jax.jit(schedule), optimizer_for(recipe, schedule)
        self._frozen = self._placement.put_state(frozen_part(recipe, start))
        self.state = self._placement.new_state(params, optimizer, recipe.seed)
        if checkpoints.steps:
            self.state, position = checkpoints.restore(checkpoints.steps[-1], self.state)
            self._batches.set_state(position)

        shared: dict[str, Any] = {"config": config, "precision": recipe.precision}
        own = {name: getattr(recipe, name) for name in ("label_smoothing", "accumulate", "remat")}
        replicated = self._placement.replicated
        self._train_step = jax.jit(
            partial(train_step, optimizer=optimizer, **shared, **own),
            out_shardings=(self._placement.of_state(self.state), replicated),
            donate_argnums=0,
        )
        self._eval_step = jax.jit(partial(eval_step, **shared), out_shardings=replicated)

    @property
    def data_position(self) -> dict[str, Any]:
        return self._batches.get_state()

    def step(self) -> dict[str, jax.Array]:
        """Begin the next update. Its metrics may not be ready yet."""
        batch = self._placement.put_batch(next(self._batches))
        self.state, metrics = self._train_step(self.state, batch, self._frozen)
        return metrics

    def validate(self) -> dict[str, float]:
        found = [
            jax.device_get(
                self._eval_step(self.state.params, self._placement.put_batch(x), self._frozen)
            )
            for batches in self._valid
            for x in batches
        ]
        if not found:
            return {}
        loss, correct, count = (math.fsum(part) for part in zip(*found, strict=True))
        return {"valid_loss": loss / count, "valid_accuracy": correct / count}

    def _open_data(self, run: Run, start: Checkpoint) -> int:
        """Returns how many tokens one device takes in one pass."""
        recipe, tokenizer = self._recipe, require_tokenizer(start.tokenizer)
        objective = OBJECTIVES[recipe.task](recipe, start.settings, tokenizer)
        corpora = [Corpus(run.prepared / x) for x in ("train", "valid") if getattr(recipe, x)]
        shape = pipeline.batch_shape(corpora, recipe.batch_tokens)
        rows_each = math.ceil(shape.rows / (self._placement.devices * recipe.accumulate))
        one_pass = replace(shape, rows=rows_each * self._placement.devices)
        rows = one_pass.rows * recipe.accumulate
        self._batches = iter(
            pipeline.training_batches(corpora[0], objective, shape, recipe.seed, rows)
        )
        self._valid = [pipeline.validation_batches(x, objective, one_pass) for x in corpora[1:]]
        return rows_each * sum(shape.lengths.values())

    def _check_memory(self, params: Any, config: Config, tokens: int) -> None:
        """A floor: weights, gradients and two moments, and the input of each layer."""
        shares = self._placement.devices if self._recipe.sharding == "full" else 1
        floats = 4 * sum(leaf.size for leaf in jax.tree.leaves(params)) // shares
        floats += tokens * config.d_model * min(config.stack(side).layers for side in config.sides)
        remedy = "lower batch_tokens, raise accumulate, or use lora_rank or sharding=full"
        require_memory(4 * floats, jax.local_devices()[0], "Each step", remedy)
