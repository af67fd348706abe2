"""Rows of tokens as a model reads them, and checks of ids: JAX never raises on a bad index."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxbart.config import Config
from jaxbart.errors import JaxbartError
from jaxbart.functional.masks import Mask


class Tokens(NamedTuple):
    """Rows of tokens. A row may hold several examples, which never attend to one another."""

    # Or, in their place, vectors of shape [*batch, length, model].
    ids: Int[Array, "*batch length"]
    positions: Int[Array, "*#batch length"]  # Within the example.
    examples: Int[Array, "*batch length"]  # Numbered from 1 in each row; 0 at padding.
    types: Int[Array, "*batch length"] | None = None  # 1 in the second text of BERT's pair.

    @staticmethod
    def padded(
        config: Config, ids: Array, mask: Array | None = None, types: Array | None = None
    ) -> "Tokens":
        """One example in each row. `mask` is false at padding."""
        rows = ids.shape[:-1] if are_vectors(ids) else ids.shape
        examples = jnp.ones(rows, int) if mask is None else jnp.asarray(mask, bool).astype(int)
        positions = jnp.arange(rows[-1])
        if config.positions_skip_padding or not config.has_encoder:
            positions = jnp.maximum(examples.cumsum(-1) - 1, 0)
        return Tokens(ids, positions, examples, types)

    @property
    def present(self) -> Bool[Array, "*batch length"]:
        return self.examples > 0

    def sees(self, keys: "Tokens") -> Mask:
        return Mask(key_segments=keys.examples, query_segments=self.examples)


def given_tokens(
    config: Config,
    name: str,
    ids: Array | None,
    mask: Array | None = None,
    types: Array | None = None,
    **vectors: Array | None,
) -> Tokens:
    """A caller's `ids`, or one of the arguments that can stand in for them, checked."""
    given = {key: x for key, x in {name: ids, **vectors}.items() if x is not None}
    if len(given) != 1:
        raise JaxbartError(f"Give one of {', '.join([name, *vectors])}, and None for the others.")
    [(key, array)] = given.items()
    if key == name:
        check_ids(array, config, name)
    else:
        check_vectors(array, config, key, has_positions=key != "encoder_outputs")
    return Tokens.padded(config, array, mask, types)


def are_vectors(ids: Array) -> bool:
    return jnp.issubdtype(ids.dtype, jnp.floating)


def check_ids(ids: ArrayLike, config: Config, name: str) -> None:
    """Check the length, and the values too unless they are being traced."""
    array = ids if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise JaxbartError(f"{name} is empty (shape {array.shape}); give at least one token id.")
    if array.dtype.kind not in "iu":
        raise JaxbartError(f"{name} must hold whole-number token ids, not {array.dtype}.")
    # `jax.export` may leave the length open.
    if isinstance(array.shape[-1], int) and array.shape[-1] > config.max_position_embeddings:
        raise JaxbartError(
            f"{name} has {array.shape[-1]:,} tokens, but the model has "
            f"{config.max_position_embeddings:,} positions; shorten it."
        )
    if isinstance(array, np.ndarray):
        outside = array[(array < 0) | (array >= config.vocab_size)]
        if outside.size:
            raise JaxbartError(
                f"{name} holds the id {outside[0]}, outside the model's vocabulary; "
                f"use ids from 0 to {config.vocab_size - 1}."
            )


def check_vectors(vectors: jax.Array, config: Config, name: str, *, has_positions: bool) -> None:
    """Check embeddings that stand in for ids, or hidden states."""
    shape = vectors.shape
    if len(shape) < 2 or shape[-1] != config.d_model or not shape[-2]:
        raise JaxbartError(f"{name} must have shape (..., length, {config.d_model}), not {shape}.")
    if not jnp.issubdtype(vectors.dtype, jnp.floating):
        raise JaxbartError(f"{name} must hold floats, not {vectors.dtype}.")
    if has_positions and isinstance(shape[-2], int):
        check_ids(np.zeros(shape[-2], int), config, name)
