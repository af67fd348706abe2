"""A stack of layers over embedded tokens: the encoder, or the decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxbart.config import Config, Side
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.cache import Cache
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.linear import embed
from jaxbart.functional.masks import Mask, MaskLike, describe
from jaxbart.functional.positions import (
    RelativeBias,
    learned_positions,
    m2m_positions,
    sinusoidal_positions,
)


class StackParts(NamedTuple):
    """A stack's layers as callables, and its tables. What a family lacks is None."""

    layers: Sequence[Callable[..., Array]]
    embedding_norm: Callable[[Array], Array] | None
    final_norm: Callable[[Array], Array] | None
    positions: Float[Array, "position model"] | None
    relative_bias: Float[Array, "bucket heads"] | None
    types: Float[Array, "type model"] | None


def apply_stack(
    parts: StackParts,
    config: Config,
    side: Side,
    x: Float[Array, "*batch query model"],
    memories: Sequence[Any] | None = None,
    *,
    positions: Int[Array, "*#batch query"] | None = None,
    types: Int[Array, "*batch query"] | None = None,
    mask: MaskLike = None,
    memory_mask: MaskLike = None,
    cache: Cache | None = None,
    dropout_key: Array | None = None,
    remat: bool = False,
    record: Callable[[Array], None] | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch query model"]:
    """Add positions to the tokens' embeddings `x`, and run the layers.

    Args:
        memories: what each layer reads of the source.
        remat: compute each layer again for the gradient, and keep only its input.
        record: is given each layer's input.
    """
    positions = jnp.arange(x.shape[-2]) if positions is None else positions
    mask = describe(mask, x.shape[:-1])
    first_key, *keys = split_key(dropout_key, 1 + len(parts.layers))
    x = _add_positions(parts, config, x, positions, types)
    x = backend.cast(dropout(x, config.dropout, first_key))
    context = {
        "positions": positions,
        "mask": mask,
        "bias": _relative_bias(parts, config, side, positions, mask, cache),
        "memory_mask": describe(memory_mask, x.shape[:-1]) if memories else None,
        "cache": cache,
        "backend": backend,
    }
    # Layers are unrolled, because a scan over stacked weights copies each of them at every step.
    for index, layer in enumerate(parts.layers):
        if record is not None:
            record(x)
        call = partial(layer, dropout_key=keys[index], **context)
        inputs = (x, memories[index]) if memories else (x,)
        x = (jax.checkpoint(call) if remat else call)(*inputs)
    return x if parts.final_norm is None else backend.cast(parts.final_norm(x))


def _add_positions(
    parts: StackParts, config: Config, x: Array, positions: Array, types: Array | None
) -> Float[Array, "*batch query model"]:
    kind = config.position_embedding_type
    if parts.types is not None:
        x = x + embed(parts.types, jnp.zeros(x.shape[:-1], int) if types is None else types)
    if parts.positions is not None:
        x = x + learned_positions(parts.positions, positions)
    elif kind == "sinusoidal_m2m":
        x = x + m2m_positions(positions, config.d_model)
    elif kind in ("sinusoidal", "sinusoidal_halves"):
        x = x + sinusoidal_positions(positions, config.d_model, halves=kind == "sinusoidal_halves")
    return x if parts.embedding_norm is None else parts.embedding_norm(x)


def _relative_bias(
    parts: StackParts, config: Config, side: Side, positions: Array, mask: Mask, cache: Cache | None
) -> RelativeBias | None:
    if parts.relative_bias is None:
        return None
    key_positions = positions[..., None, :]
    if cache is not None:
        # The slots that a row sees in a cache are its ancestors, in order.
        key_positions = mask.dense(positions.shape[-1], cache.slots).cumsum(-1) - 1
    return RelativeBias(
        parts.relative_bias,
        positions,
        key_positions,
        bidirectional=side == "encoder",
        max_distance=config.relative_max_distance,
    )
