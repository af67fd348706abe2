"""JAX never raises on a bad index, so ids and lengths are checked before they reach it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbart.config import Config
from jaxbart.errors import JaxbartError


def check_ids(ids: ArrayLike, config: Config, name: str) -> None:
    """Check the length, and the values too unless they are being traced."""
    array = ids if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise JaxbartError(f"{name} is empty (shape {array.shape}); give at least one token id.")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise JaxbartError(f"{name} must hold whole-number token ids, not {array.dtype}.")
    if array.shape[-1] > config.max_position_embeddings:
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
    if has_positions:
        check_ids(np.zeros(shape[-2], int), config, name)
