"""A run's compiled steps, with its data and its state on the devices."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import grain
import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxbart.engine.examples import Batch
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.host import require_memory
from jaxbart.hub.checkpoint import Checkpoint, require_tokenizer
from jaxbart.training import speed, validation
from jaxbart.training.data import pipeline
from jaxbart.training.objectives import Objective, objective_for
from jaxbart.training.objectives.labels import REGRESSION
from jaxbart.training.own_code import OwnCode
from jaxbart.training.recipe import Recipe
from jaxbart.training.rollouts import Rollouts
from jaxbart.training.run.checkpoints import Checkpoints
from jaxbart.training.run.folder import Run
from jaxbart.training.run.history import Metrics, score_name
from jaxbart.training.run.prepared import Prepared
from jaxbart.training.sharding import Placement, gathered, on_host
from jaxbart.training.step.freezing import by_path
from jaxbart.training.step.optimizers import schedule_for
from jaxbart.training.step.trainable import merged, split_weights
from jaxbart.training.step.update import TrainState, predict_step, train_step, validation_step

_BATCHES_AHEAD = 2
_SAMPLING_KEYS = 2**31  # Those of dropout count from 0.


class Trainer:
    """Resumes from the newest checkpoint, and has `done` of the `steps`. It must be closed."""

    def __init__(self, recipe: Recipe, run: Run, code: OwnCode, checkpoints: Checkpoints) -> None:
        self._recipe, self._checkpoints, prepared = recipe, checkpoints, Prepared(run.prepared)
        self.done, self.steps = max(checkpoints.steps, default=0), prepared.steps(recipe)
        start = prepared.start(recipe, code.module)
        self._config = config = start.settings.config
        placement = Placement(config, recipe.sharding, recipe.tensor_devices, start.params)
        self._placement = placement
        self._open_data(prepared, start)

        first_steps = run.described().get("first_steps", self.steps)
        schedule = schedule_for(recipe, config, self.steps, first_steps)
        self._schedule = jax.jit(schedule) if code.follows_schedule else None
        optimizer = code.optimizer_for(recipe, schedule)
        with on_host():
            trained, frozen = split_weights(recipe, start.params)
        shapes = _state_shapes(trained, optimizer, placement)
        self._check_memory(shapes)
        self.flops_per_token = self._flops_per_token(trained, frozen)
        self._compile(start, code, optimizer, shapes)
        self._frozen = placement.put_frozen(frozen)
        self._teacher = placement.put_teacher(prepared.teacher(recipe))
        self._reference = None
        if self._objective.uses_reference:
            self._reference = placement.put_state(prepared.reference(trained))
        if self.done:
            del start, trained, frozen  # So that the restored weights are the only ones in memory.
            self._state = placement.order.interleave(checkpoints.restore(self.done, shapes))
            self._batches.set_state(checkpoints.progress(self.done)["data"])
        else:
            self._state = placement.new_state(trained, optimizer, recipe.seed)

    def close(self) -> None:
        self._batches.close()

    def save(self, metrics: Metrics) -> None:
        progress = {"data": self._batches.get_state(), "metrics": metrics}
        self._checkpoints.save(self.done, self._placement.order.restore(self._state), progress)

    def step(self, signal: int) -> Metrics:
        """Begin the next update. Its metrics are arrays that may not be ready yet.

        With several processes, they include the highest `signal` that any of them gave.
        """
        signals = self._placement.by_device(signal) if jax.process_count() > 1 else None
        rate = {"learning_rate": self._schedule(self.done)} if self._schedule else {}
        batch, sampled = next(self._batches), Metrics()
        if self._rollouts:
            batch, sampled = self._rolled_out(batch, self.done + 1)
        others = (self._frozen, self._teacher, self._reference)
        self._state, found = self._train_step(self._state, signals, batch, *others)
        self.done += 1
        return {"step": self.done, "loss": found["loss"], **sampled, **found, **rate}

    def _rolled_out(self, prompts: Any, step: int) -> tuple[Batch, Metrics]:
        """The draws depend only on the seed and the step. Validation counts down from 0."""
        assert self._rollouts
        key = jax.random.fold_in(jax.random.key(self._recipe.seed), _SAMPLING_KEYS + step)
        with blamed_on(f"Step {step:,}" if step > 0 else "Validation"):
            return self._rollouts(prompts, self._state.params, self._frozen, key)

    def validate(self) -> Metrics:
        """For a mixture, each part's scores as `valid_loss/NAME`, and their plain means."""
        by_part = {name: self._validate_part(name) for name in self._valid}
        if not (self._recipe.mixture and by_part):
            return by_part.get("", {})
        samples = [x for found in by_part.values() for x in found.pop("samples", [])[:1]]
        scores = list(by_part.values())
        shared = [key for key in scores[0] if all(key in found for found in scores)]
        means: Metrics = {key: statistics.fmean(x[key] for x in scores) for key in shared}
        each = {f"{key}/{name}": x for name, found in by_part.items() for key, x in found.items()}
        return means | each | ({"samples": samples} if samples else {})

    def _validate_part(self, name: str) -> Metrics:
        if self._rollouts:
            sums = [self._validate_samples(x, number) for number, x in enumerate(self._valid[name])]
        else:
            step = partial(self._validation_step, reference=self._reference)
            sums = self._on_validation_data(step, name)
        count = math.fsum(x.pop("labels") for x in sums)
        keys = sorted(sums[0], key=lambda key: key != "valid_loss")
        found: Metrics = {key: math.fsum(x[key] for x in sums) / count for key in keys}
        score, is_finite = score_name(self._recipe), math.isfinite(found["valid_loss"])
        if score not in found and self._recipe.objective is not None:
            raise JaxbartError(f"The objective gives no {self._recipe.metric}; leave out metric.")
        if (score not in found or self._recipe.task == "embed") and is_finite:
            found |= self._measure_outputs(name)
            if jax.process_count() > 1:  # All must stop at the same step, however each rounds.
                found[score] = float(multihost_utils.broadcast_one_to_all(found[score]))
        return found

    def _validate_samples(self, prompts: Any, number: int) -> Metrics:
        """Their loss is near 0 however good they are, so minus the reward stands in for it."""
        means = self._rolled_out(prompts, -number)[1]
        sums = {f"valid_{x}": len(prompts) * mean for x, mean in means.items()}
        return sums | {"valid_loss": -sums["valid_reward"], "labels": len(prompts)}

    def _measure_outputs(self, name: str) -> Metrics:
        if labels := self._config.labels:
            batches = self._on_validation_data(self._predict_step, name)
            return {"valid_f1": validation.label_f1(labels, self._config.head == "tokens", batches)}
        weights = merged(*gathered((self._state.params, self._frozen)))
        return validation.measure_texts(self._objectives[name], weights)

    def _on_validation_data(self, step: Any, name: str) -> list[Any]:
        params, frozen = self._state.params, self._frozen
        return jax.device_get([step(params, batch, frozen) for batch in self._valid[name]])

    def _compile(self, start: Checkpoint, code: OwnCode, optimizer: Any, shapes: Any) -> None:
        recipe, placement = self._recipe, self._placement
        jit = partial(jax.jit, out_shardings=placement.replicated)
        shared: dict[str, Any] = {"config": self._config, "precision": recipe.precision}
        self._predict_step = jit(partial(predict_step, **shared))
        shared |= {"regression": start.settings.problem_type == REGRESSION, "loss": code.loss}
        shared["objective"] = self._objective
        own = {name: getattr(recipe, name) for name in ("label_smoothing", "remat")}
        own["accumulate"] = 1 if self._objective.sees_whole_batch else recipe.accumulate
        self._validation_step = jit(partial(validation_step, **shared))
        step: Any = partial(train_step, optimizer=optimizer, **shared, **own)

        def update(state: TrainState, signals: jax.Array | None, batch: Batch, *rest: Any) -> Any:
            frozen, teacher, reference = rest
            state, found = step(state, batch, frozen, teacher, reference=reference)
            sides = filter(None, (batch.source, batch.target))
            found["tokens"] = sum(x.present.sum() * (x.ids.size // x.examples.size) for x in sides)
            # In the step's own program, processes learn of a signal without a further wait.
            return state, found if signals is None else found | {"signal": signals.max()}

        shardings = (placement.of_state(shapes), placement.replicated)
        self._train_step = jax.jit(update, out_shardings=shardings, donate_argnums=0)

    def _open_data(self, prepared: Prepared, start: Checkpoint) -> None:
        recipe, placement = self._recipe, self._placement
        sources, shape = prepared.sources(recipe), prepared.batch_shape(recipe)
        self._objectives: dict[str, Objective] = {
            name: objective_for(part)(part, start.settings, require_tokenizer(start.tokenizer))
            for name, part in recipe.parts.items()
        }
        self._objective = objective = next(iter(self._objectives.values()))  # All share its loss.
        self._mean_lengths = {k: float(x) for k, x in pipeline.mean_lengths(sources).items()}
        rows_each = math.ceil(shape.rows / (placement.row_shares * recipe.accumulate))
        self._tokens_per_device = rows_each * sum(shape.lengths.values())
        rows = rows_each * placement.row_shares * recipe.accumulate

        draws = [x.drawn for x in self._objectives.values()]
        self._rollouts = objective.sampling and Rollouts(objective, placement, shape, rows)

        def placed(make: Callable[..., Any], rows: int) -> grain.IterDataset[Any]:
            if self._rollouts:  # The prompts stay on the host until their step.
                return make(None)
            return make(placement.own_rows(rows)).map(partial(placement.put_batch, rows=rows))

        batches = placed(
            partial(pipeline.training_batches, sources, draws, shape, recipe.seed), rows
        )
        self._batches = iter(
            grain.experimental.ThreadPrefetchIterDataset(
                batches, prefetch_buffer_size=_BATCHES_AHEAD
            )
        )
        if not (objective.sees_whole_batch or self._rollouts):
            rows //= recipe.accumulate
            shape = replace(shape, rows=rows)
        self._valid = {
            name: placed(partial(pipeline.validation_batches, source.valid, draw, shape), rows)
            for name, source, draw in zip(recipe.parts, sources, draws, strict=True)
            if source.valid
        }

    def _flops_per_token(self, trained: Any, frozen: Any) -> float:
        own, others = (sum(map(np.size, jax.tree.leaves(x))) for x in (trained, frozen))
        share = own / (own + others)
        return speed.flops_per_token(self._config, self._mean_lengths, by_path(trained), share)

    def _check_memory(self, state: TrainState) -> None:
        """Check a lower bound: weights, gradients, optimizer state and each layer's input."""
        config, arrays = self._config, [state.params, state.params, state.optimizer_state]
        arrays += [state.params] * self._objective.uses_reference
        floats = sum(leaf.size for leaf in jax.tree.leaves(arrays)) // self._placement.state_shares
        layers = min(config.stack(side).layers for side in config.sides)
        floats += self._tokens_per_device * config.d_model * layers
        remedy = "lower batch_tokens, raise accumulate, or use lora_rank or sharding=full"
        require_memory(4 * floats, jax.local_devices()[0], "Each step", remedy)


def _state_shapes(trained: Any, optimizer: Any, placement: Placement) -> TrainState:
    """The shape, type and sharding of each array of the state, which is not made."""
    shapes = jax.eval_shape(lambda x: TrainState.create(x, optimizer, jax.random.key(0)), trained)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        placement.of_state(shapes),
    )
