"""Fused attention for the encoder on NVIDIA GPUs."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbart.functional.backend import Backend
from jaxbart.functional.masks import Mask

_TILE = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FusedAttentionBackend(Backend):
    """Attention in bfloat16 that never writes its scores to memory."""

    implementation: Literal["cudnn", "xla"] = field(default="cudnn", metadata={"static": True})

    def attention(self, query: Array, key: Array, value: Array, mask: Mask, **extras: Any) -> Array:
        batch, _, queries, _ = query.shape
        # Only a padded source attending to itself: a decoding step's few scores gain nothing.
        unsuited = extras.get("bias") is not None or extras.get("dropout_key") is not None
        unsuited = unsuited or queries % _TILE or query.shape != key.shape
        if unsuited or mask.causal or mask.query_segments is not None or mask.allowed is not None:
            return super().attention(query, key, value, mask, **extras)
        query, key, value = (x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (query, key, value))
        dense = jnp.broadcast_to(
            mask.dense(queries, queries)[..., None, :, :], (batch, 1, queries, queries)
        )
        fused = jax.nn.dot_product_attention(
            query, key, value, mask=dense, implementation=self.implementation
        )
        return fused.swapaxes(1, 2).astype(jnp.float32)


@functools.cache
def has_cudnn_attention(head_width: int) -> bool:
    """Whether cuDNN's attention runs here and agrees with plain JAX.

    That depends on the card, the cuDNN version and the head width, so it is tried.
    """
    x = jax.random.normal(jax.random.key(0), (1, 2, _TILE, head_width))
    mask = Mask(key_segments=(jnp.arange(_TILE) < _TILE - 3)[None])
    try:
        fused = jax.jit(FusedAttentionBackend().attention)(x, x, x, mask)
        return bool(jnp.allclose(fused, Backend().attention(x, x, x, mask), atol=0.1))
    except (RuntimeError, ValueError):
        return False
