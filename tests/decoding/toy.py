"""A model that is not BART, whose logits depend on its whole history and on its order."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbart import decoding
from tests.support import normal

START, EOS = 1, 0


class Toy(NamedTuple):
    features: np.ndarray  # [position, token, feature]
    readout: np.ndarray  # [feature, token]

    @staticmethod
    def random(seed, vocab):
        return Toy(normal(seed, 40, vocab, 6), normal(seed + 1, 6, vocab) * 0.7)

    def log_probs(self, sequence):
        """Of the token after `sequence`, worked out with no cache."""
        state = sum(self.features[place, token] for place, token in enumerate(sequence))
        logits = np.sin(state) @ self.readout
        return logits - np.log(np.exp(logits).sum())

    def steps(self, tokens, prompt=(START,)):
        return [self.log_probs([*prompt, *tokens[:i]])[token] for i, token in enumerate(tokens)]

    def step(self, cache, rows):
        new = jnp.asarray(self.features)[rows.positions, rows.tokens]
        cache = jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=0))(
            cache, new, rows.offset
        )
        state = (rows.mask[..., None] * cache[:, None]).sum(2)
        return (jnp.sin(state)[..., None] * self.readout).sum(-2), cache


def options(**settings):
    return decoding.Options(**{"decoder_start_token_id": START, "eos_token_id": EOS} | settings)


@partial(jax.jit, static_argnames=("options", "draft_length"))
def decode(toy, options, source=None, key=None, draft_length=0):
    source = jnp.full((1, 1), -1) if source is None else source
    return decoding.generate(
        toy.step,
        lambda slots: jnp.zeros((len(source), slots, 6)),
        options,
        source=source,
        key=key,
        draft_length=draft_length,
    )


def as_lists(sequences, index=0):
    rows = zip(sequences.tokens[index].tolist(), sequences.lengths[index].tolist(), strict=True)
    return [tokens[:length] for tokens, length in rows]
