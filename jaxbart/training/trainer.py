"""A run's compiled steps, with its data and its state on the devices."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxbart.host import require_memory
from jaxbart.hub.checkpoint import read_checkpoint, require_tokenizer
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
        # A family's config.json may have one key for several rates.
        config = replace(start.settings.config, **recipe.architecture if recipe.model else {})
        self._placement = placement = Placement(full=recipe.sharding == "full")
        self._frozen = placement.put_state(frozen_part(recipe, start))
        self.schedule = jax.jit(schedule_for(recipe, config))

        objective = OBJECTIVES[recipe.task](
            recipe, start.settings, require_tokenizer(start.tokenizer)
        )
        corpora = [Corpus(run.prepared / x) for x in ("train", "valid") if getattr(recipe, x)]
        shape = pipeline.batch_shape(corpora, recipe.batch_tokens)
        parts = placement.devices * recipe.accumulate
        rows = parts * math.ceil(shape.rows / parts)
        self._batches = iter(
            pipeline.training_batches(corpora[0], objective, shape, recipe.seed, rows)
        )
        valid_rows = rows // recipe.accumulate
        valid_shape = replace(shape, rows=valid_rows)
        self._valid = [
            pipeline.validation_batches(x, objective, valid_shape, valid_rows) for x in corpora[1:]
        ]

        tokens = rows // parts * sum(shape.lengths.values())
        layers = config.encoder_layers + config.decoder_layers
        state_bytes = 16 * sum(x.size for x in jax.tree.leaves(params))
        require_memory(
            state_bytes // (placement.devices if recipe.sharding == "full" else 1)
            + 4 * tokens * config.d_model * layers,
            jax.local_devices()[0],
            "Each step",
            "lower batch_tokens, raise accumulate, or use lora_rank or sharding=full",
        )

        optimizer = optimizer_for(recipe, config)
        self.state = placement.new_state(params, optimizer, recipe.seed)
        if checkpoints.steps:
            self.state, position = checkpoints.restore(checkpoints.steps[-1], self.state)
            self._batches.set_state(position)
        self._train_step = jax.jit(
            partial(
                train_step,
                config=config,
                optimizer=optimizer,
                label_smoothing=recipe.label_smoothing,
                accumulate=recipe.accumulate,
                precision=recipe.precision,
                remat=recipe.remat,
            ),
            out_shardings=(placement.of_state(self.state), placement.replicated),
            donate_argnums=0,
        )
        evaluate = partial(eval_step, config=config, precision=recipe.precision)
        self._eval_step = jax.jit(evaluate, out_shardings=placement.replicated)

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
