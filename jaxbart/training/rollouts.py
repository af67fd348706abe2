"""Between a batch of prompts and its step: sample from the weights as they are on the devices."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.config import Config
from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.examples import Batch, pad_examples
from jaxbart.engine.tokens import generate_tokens
from jaxbart.errors import JaxbartError
from jaxbart.training.data.pipeline import PackedShape
from jaxbart.training.objectives import Objective
from jaxbart.training.sharding import Placement

_SHORTEST = 16


class Rollouts:
    """Every process samples its own rows, and then sees all samples, so that all pad alike."""

    def __init__(
        self, objective: Objective, placement: Placement, shape: PackedShape, rows: int
    ) -> None:
        self._objective, self._placement, self._rows = objective, placement, rows
        self._side = "source" if objective.config.has_encoder else "target"
        self._shape = shape
        sample = partial(_sample, objective.config, objective.sampling)
        self._sample = jax.jit(sample, out_shardings=placement.replicated)

    def __call__(
        self, examples: Sequence[Any], params: Any, frozen: Any, key: Array
    ) -> tuple[Batch, dict[str, float]]:
        """The batch to learn from, and the objective's metrics of its samples."""
        ids = np.zeros((self._rows, self._prompt_length), np.int32)
        lengths = np.ones(self._rows, np.int32)  # Rows that only fill a device have one token.
        for row, example in enumerate(examples):
            lengths[row] = len(prompt := example[self._side])
            ids[row, : len(prompt)] = prompt
        tokens, lengths = jax.device_get(
            self._sample(params, frozen, *self._put((ids, lengths)), key)
        )
        tokens, lengths = tokens[: len(examples)], lengths[: len(examples)]
        if not lengths.all():
            raise JaxbartError(
                "The model's probabilities are NaN; begin with a lower learning_rate."
            )
        samples = [
            [x[:n].tolist() for x, n in zip(*group, strict=True)]
            for group in zip(tokens, lengths, strict=True)
        ]
        learnt, metrics = self._objective.rollout(examples, samples)
        sides = learnt[0].keys() & {"source", "target"}
        padded = {
            side: _bucket(max(len(x[side]) for x in learnt), self._objective.limit)
            for side in sides
        }
        batch = pad_examples(learnt, self._rows, padded)
        return self._put(batch), {name: float(x) for name, x in metrics.items()}

    @property
    def _prompt_length(self) -> int:
        """The longest, without the packer's rounding, which might leave the answer no room."""
        config, options = self._objective.config, self._objective.sampling
        assert options
        written = 0 if config.has_encoder else (options.max_new_tokens or 0) - 1
        return min(self._shape.lengths[self._side], config.max_position_embeddings - written)

    def _put[Tree](self, whole: Tree) -> Tree:
        own = self._placement.own_rows(self._rows)
        return self._placement.put_batch(jax.tree.map(lambda x: x[own], whole), self._rows)


def _sample(
    config: Config, options: Any, params: Any, frozen: Any, ids: Array, lengths: Array, key: Array
) -> tuple[Array, Array]:
    weights = params if frozen is None else frozen.attach(params, None)
    mask = jnp.arange(ids.shape[1]) < lengths[:, None]
    found = generate_tokens(weights, ids, key, config=config, options=options, source_mask=mask)
    return found.tokens, found.lengths


def _bucket(length: int, limit: int) -> int:
    """Each length compiles a step, so there are two for each doubling."""
    step = power_of_two_bucket(length, _SHORTEST, 2 * limit) // 4
    return min(max(math.ceil(length / step) * step, _SHORTEST), limit)
