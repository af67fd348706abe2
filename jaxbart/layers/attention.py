"""Multi-head attention (Vaswani et al. 2017, section 3.2.2), over a sequence or its source."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxbart.backends import operations
from jaxbart.backends.plain import Scoring, as_floats, cast
from jaxbart.functional import attention
from jaxbart.functional.attention import merge_heads, split_heads
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.masks import MaskLike
from jaxbart.functional.params import Params
from jaxbart.functional.positions import dense_bias
from jaxbart.functional.rotary import rotary_positions
from jaxbart.functional.spec import BlockSpec
from jaxbart.layers.base import Child, Layer, pytree
from jaxbart.layers.basic import basic_layers, project
from jaxbart.layers.cache import takes_key_values
from jaxbart.layers.context import Context, Keywords


class _Attention(Layer):
    output: Child
    query_norm: Child | None = None
    key_norm: Child | None = None
    shards = 1  # How many devices the fused weight is interleaved for; see `head_order`.

    def __init__(self, params: Params, spec: BlockSpec) -> None:
        super().__init__(**basic_layers(params, spec))
        self.heads, self.key_value_heads = spec.heads, spec.key_value_heads or spec.heads
        self.scaled, self.scale = spec.scale_attention, spec.attention_scale
        self.soft_cap, self.dropout_rate = spec.attention_soft_cap, spec.attention_dropout

    @property
    def fused_heads(self) -> tuple[int, ...]:
        """The number of heads in each part of the fused weight."""
        return self.key_value_heads, self.key_value_heads

    def _project_fused(self, linear: Child, x: Array, context: Context) -> list[Array]:
        parts = split_fused(project(linear, x, context), self.fused_heads, self.shards)
        return [split_heads(*part) for part in zip(parts, self.fused_heads, strict=True)]

    def _attend(self, query: Array, seen: KeyValues, context: Context, *, is_cross: bool) -> Array:
        """Concat(head_1, ..., head_h) Wᴼ."""
        scale = (self.scale or query.shape[-1] ** -0.5) if self.scaled else 1.0
        scoring = Scoring(scale, self.soft_cap, context.dtype, context.precision, context.is_long)
        inputs = (query, *seen, context.mask, scoring, context.bias)
        if self.dropout_rate and context.dropout_key is not None:
            heads = operations.attention_with_dropout(
                *inputs, self.dropout_rate, context.dropout_key
            )
        else:
            heads = operations.attention(*inputs, context.active_rows)
        if context.observer and context.observer.wants_attention:
            weights = _weights(query, as_floats(seen.key), context, scoring)
            context.observer.see_attention(weights, is_cross=is_cross)
        return project(self.output, merge_heads(heads), context)


@pytree
class SelfAttention(_Attention):
    query_key_value: Child
    relative_bias: Any = None
    window = 0  # In a block, it is the block that has one.

    def __init__(self, params: Params, spec: BlockSpec) -> None:
        super().__init__(params, spec)
        self.rotary, self.relative = spec.rotary, spec.relative

    @property
    def reads_positions(self) -> bool:  # type: ignore[override]
        return inspect.unwrap(type(self).apply_positions) is not SelfAttention.apply_positions

    @property
    def fused_heads(self) -> tuple[int, ...]:
        return self.heads, *super().fused_heads

    def apply_positions(
        self,
        query: Float[Array, "*batch heads length width"],
        key: Float[Array, "*batch groups length width"],
        positions: Int[Array, "*batch length"],
    ) -> tuple[Array, Array]:
        """Override this to change queries and keys, as rotary positions do.

        It is called once for each token, before the keys are written to the cache.

        Args:
            query: the queries of every head.
            key: the keys of every key-value head.
            positions: each token's position in its sequence.
        """
        if self.rotary is None:
            return query, key
        query, key = (rotary_positions(x, positions, self.rotary) for x in (query, key))
        return query, key

    @takes_key_values
    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        *,
        mask: MaskLike = None,
        causal: bool = False,
        dropout_key: Array | None = None,
        **keywords: Unpack[Keywords],
    ) -> Float[Array, "*batch query model"]:
        """MultiHead(x, x, x).

        Args:
            x: the hidden states.
            mask: `[..., query, key]`, true to attend. For padding, pass `mask[..., None, :]`.
            causal: let each token attend only to itself and to earlier tokens.
            dropout_key: a random key. Without one, there is no dropout.
            **keywords: what a replaced layer is given, such as `bias`, `positions` and `cache`.
                With a `cache` from `empty_cache` and an `offset`, as `functional.block` takes
                them, the call returns the output and the new cache.
        """
        context = Context.of(self, x, mask=mask, dropout_key=dropout_key, **keywords)
        context = context.with_positions(x).looking_back(causal).with_window(self.window)
        positions = jnp.broadcast_to(jnp.asarray(context.positions), x.shape[:-1])

        query, key, value = self._project_fused(self.query_key_value, x, context)
        query, key = _normalized(self.query_norm, query), _normalized(self.key_norm, key)
        query, key = self.apply_positions(query, key, positions)

        seen = KeyValues(key, value)
        if cache := context.cache:
            new = KeyValues(cast(key, cache.dtype), cast(value, cache.dtype))
            seen = cache.write(cache.next_name(), new)
        if self.relative:
            context = context.with_relative_bias(self.relative_bias[...], self.relative)
        return self._attend(query, seen, context, is_cross=False)


@pytree
class CrossAttention(_Attention):
    query: Child
    key_value: Child

    def memory(
        self, source: Float[Array, "*batch key model"], *, context: Context | None = None
    ) -> KeyValues:
        """The source's keys and values, to be shared by all decoding steps and beams.

        Args:
            source: the encoder's output.
        """
        key, value = self._project_fused(self.key_value, source, Context.of(self, source, context))
        return KeyValues(_normalized(self.key_norm, key), value)

    def memory_in(self, context: Context, source: Array) -> KeyValues:
        """`memory` in a model's precision. A subclass's own method is told nothing of that."""
        is_overridden = "memory" in vars(self)
        return self.memory(source) if is_overridden else self.memory(source, context=context)

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch key model"] | KeyValues,
        *,
        mask: MaskLike = None,
        dropout_key: Array | None = None,
        **keywords: Unpack[Keywords],
    ) -> Float[Array, "*batch query model"]:
        """MultiHead(x, source, source).

        Args:
            x: the hidden states of the sequence that attends.
            source: the encoder's output, or its keys and values from `memory`.
            mask: `[..., query, key]`, true to attend. For padding, pass `mask[..., None, :]`.
            dropout_key: a random key. Without one, there is no dropout.
            **keywords: what a replaced layer is given, such as `bias` and `token_mask`.
        """
        context = Context.of(self, x, mask=mask, dropout_key=dropout_key, **keywords)
        if not isinstance(source, KeyValues):
            source = self.memory_in(replace(context, token_mask=None), source)
        query = split_heads(project(self.query, x, context), self.heads)
        return self._attend(_normalized(self.query_norm, query), source, context, is_cross=True)


def split_fused(fused: Any, shares: Sequence[int], shards: int) -> list[Any]:
    """Cut the last axis into parts in proportion to `shares`. Each shard has a piece of each part.

    >>> [part.tolist() for part in split_fused(jnp.arange(6), (2, 1), shards=2)]
    [[0, 1, 3, 4], [2, 5]]
    """
    rows, library = fused.shape[:-1], fused.__array_namespace__()
    pieces = fused if shards == 1 else fused.reshape(*rows, shards, -1)
    ends = [pieces.shape[-1] * end // sum(shares) for end in itertools.accumulate(shares[:-1])]
    return [part.reshape(*rows, -1) for part in library.split(pieces, ends, axis=-1)]


def as_cached(memory: KeyValues, context: Context) -> KeyValues:
    """A source's keys and values as decoding keeps them. They are most of what a step reads."""
    if context.precision == "int8" and context.dtype is None:
        return jax.tree.map(operations.quantize, memory)
    return KeyValues(*(cast(x, cache_dtype(context)) for x in memory))


def cache_dtype(context: Context) -> str | None:
    return None if context.precision == "float32" else "bfloat16"


def _normalized(norm: Child | None, heads: Array) -> Array:
    """Normalise with the head axis after the token axis, which is their order in memory."""
    return heads if norm is None else norm(heads.swapaxes(-2, -3)).swapaxes(-2, -3)


def _weights(query: Array, key: Array, context: Context, scoring: Scoring) -> Array:
    queries, bias = query.shape[-2], context.bias
    return attention.attention_weights(
        query,
        jnp.repeat(key, query.shape[-3] // key.shape[-3], axis=-3),
        context.mask.dense(queries, key.shape[-2])[..., None, :, :],
        bias=None if bias is None else dense_bias(bias, queries),
        scale=scoring.scale,
        cap=scoring.soft_cap,
    )
