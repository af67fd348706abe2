"""One Transformer layer, for the encoder and the decoder alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxbart.config import Activation, Config, NormPlacement, NormType, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.cache import Cache, KeyValues
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.feed_forward import FeedForwardParams, feed_forward
from jaxbart.functional.masks import MaskLike
from jaxbart.functional.multi_head import (
    CrossAttentionParams,
    SelfAttentionParams,
    cross_attention,
    self_attention,
)
from jaxbart.functional.norm import NormParams
from jaxbart.functional.positions import Bias


class BlockParams(TypedDict):
    self_attention: SelfAttentionParams
    self_attention_norm: NormParams
    cross_attention: NotRequired[CrossAttentionParams]
    cross_attention_norm: NotRequired[NormParams]
    feed_forward: FeedForwardParams
    feed_forward_norm: NormParams


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """What a block needs to know besides its parameters. Static under `jax.jit`."""

    heads: int
    activation: Activation = "gelu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    norm_placement: NormPlacement = "post"
    norm_type: NormType = "layer"
    norm_epsilon: float = 1e-5
    scale_attention: bool = True

    def normalize(self, params: NormParams, x: Array, backend: Backend = PLAIN) -> Array:
        return backend.normalize(params, x, self.norm_type, self.norm_epsilon)


def block_spec(config: Config, side: Side) -> BlockSpec:
    return BlockSpec(
        heads=config.stack(side).heads,
        activation=config.activation_function,
        dropout=config.dropout,
        attention_dropout=config.attention_dropout,
        activation_dropout=config.activation_dropout,
        norm_placement=config.norm_placement,
        norm_type=config.norm_type,
        norm_epsilon=config.norm_epsilon,
        scale_attention=config.scale_attention,
    )


class Sublayer(NamedTuple):
    function: Callable[..., Array]  # (x, dropout_key=) -> what to add to x
    norm: Callable[[Array], Array]


def apply_block(
    x: Float[Array, "*batch query model"],
    sublayers: Sequence[Sublayer],
    spec: BlockSpec,
    dropout_key: Array | None,
    backend: Backend,
) -> Float[Array, "*batch query model"]:
    """Norm(x + Dropout(Sublayer(x))) in turn, or with pre-norm x + Dropout(Sublayer(Norm(x)))."""
    keys = iter(split_key(dropout_key, 6))
    norm_first = spec.norm_placement == "pre"
    for function, norm in sublayers:
        update = function(norm(x) if norm_first else x, dropout_key=next(keys))
        x = x + dropout(update, spec.dropout, next(keys))
        x = backend.cast(x if norm_first else norm(x))
    return x


def block(
    params: BlockParams,
    x: Float[Array, "*batch query model"],
    spec: BlockSpec,
    *,
    mask: MaskLike = None,
    bias: Bias | None = None,
    memory: KeyValues | None = None,
    memory_mask: MaskLike = None,
    cache: KeyValues | None = None,
    offset: Int[Array, "#batch"] | None = None,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    backend: Backend = PLAIN,
) -> tuple[Float[Array, "*batch query model"], KeyValues]:
    """Self-attention, cross-attention if there is a `memory`, then the feed-forward network.

    Args:
        mask, bias: for self-attention; see `self_attention`.
        memory, memory_mask: for cross-attention; see `project_memory`.
        cache: the keys and values of `x` are written to it at `offset`, and `mask` ranges over
            its slots.
        dtype: what to compute in and return. `dtype=x.dtype` suits a `lax.scan` over layers.

    Returns:
        The output, and the keys and values that self-attention read: the updated cache, if one
        was given.
    """
    seen: Cache = _Uncached([], jnp.zeros(1, int), 0)
    if cache is not None:
        if offset is None or mask is None:
            raise JaxbartError("A cache needs an offset to write at, and a mask over its slots.")
        seen = Cache([cache], offset, cache.key.shape[-2])
    x, [keys_and_values] = _block(
        params,
        x,
        spec,
        memory,
        mask=mask,
        bias=bias,
        memory_mask=memory_mask,
        cache=seen,
        dropout_key=dropout_key,
        backend=backend.computing_in(dtype),
    )
    return x, keys_and_values


def stacked_block(
    params: BlockParams,
    spec: BlockSpec,
    x: Float[Array, "*batch query model"],
    memory: KeyValues | None = None,
    *,
    positions: Array,
    cache: Cache | None,
    **context: Any,
) -> Float[Array, "*batch query model"]:
    """A block as a stack calls it. Under an inner `jit`, all layers share one trace."""
    x, written = _shared_block(
        params, x, spec, memory, cache=cache and cache.take_next(), **context
    )
    if cache is not None:
        cache.written += written
    return x


class _Uncached(Cache):
    """Only notes the keys and values, for `block` to return."""

    def extend[Tree](self, new: Tree) -> Tree:
        self.written.append(new)
        return new


def _block(
    params: BlockParams,
    x: Array,
    spec: BlockSpec,
    memory: KeyValues | None,
    *,
    mask: MaskLike,
    bias: Bias | None,
    memory_mask: MaskLike,
    cache: Cache | None,
    dropout_key: Array | None,
    backend: Backend,
) -> tuple[Array, list[Any]]:
    by_name: Any = params

    def sublayer(name: str, function: Callable[..., Array], **settings: Any) -> Sublayer:
        bound = partial(function, by_name[name], backend=backend, **settings)
        return Sublayer(bound, partial(spec.normalize, by_name[f"{name}_norm"], backend=backend))

    scoring = {"scaled": spec.scale_attention, "dropout_rate": spec.attention_dropout}
    own = {"heads": spec.heads, "mask": mask, "bias": bias, "cache": cache}
    sublayers = [sublayer("self_attention", self_attention, **own, **scoring)]
    if memory is not None:
        source = {"memory": memory, "mask": memory_mask}
        sublayers.append(sublayer("cross_attention", cross_attention, **source, **scoring))
    hidden = {"activation": spec.activation, "dropout_rate": spec.activation_dropout}
    sublayers.append(sublayer("feed_forward", feed_forward, **hidden))
    x = apply_block(x, sublayers, spec, dropout_key, backend)
    return x, [] if cache is None else cache.written


_shared_block = jax.jit(_block, static_argnames="spec")
