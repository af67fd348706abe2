"""Between a batch of prompts and its step: sample from the weights as they are on the devices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.config import Config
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
        config, options = objective.config, objective.sampling
        assert options
        assert options.max_new_tokens
        # The packer rounds lengths up, which might leave a decoder no room for the answer.
        room = config.max_position_embeddings
        room -= 0 if config.has_encoder else options.max_new_tokens - 1
        self._longest = {"source": min(shape.lengths["source"], room)}
        self._longest["target"] = options.max_new_tokens
        sample = partial(_sample, config, options)
        self._sample = jax.jit(sample, out_shardings=placement.replicated)

    def __call__(
        self, examples: Sequence[Any], params: Any, frozen: Any, key: Array
    ) -> tuple[Batch, dict[str, float]]:
        """The batch to learn from, and the objective's metrics of its samples."""
        ids = np.zeros((self._rows, self._longest["source"]), np.int32)
        lengths = np.ones(self._rows, np.int32)  # Rows that only fill a device have one token.
        for row, example in enumerate(examples):
            lengths[row] = len(prompt := example["source"])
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
        padded = {
            side: _bucket(max(len(x[side]) for x in learnt), longest)
            for side, longest in self._longest.items()
        }
        batch = pad_examples(learnt, self._rows, padded)
        return self._put(batch), {name: float(x) for name, x in metrics.items()}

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


def _bucket(length: int, longest: int) -> int:
    """Each length compiles a step, so there are few: the longest, two thirds of that, and so on."""
    while (shorter := longest * 2 // 3) >= max(length, _SHORTEST):
        longest = shorter
    return longest
