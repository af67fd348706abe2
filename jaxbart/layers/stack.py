"""A stack of layers over embedded tokens: the encoder, or the decoder."""

from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbart.config import Config, Side
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.linear import embed
from jaxbart.functional.masks import MaskLike
from jaxbart.functional.params import Params
from jaxbart.functional.positions import (
    learned_positions,
    m2m_positions,
    sinusoidal_positions,
)
from jaxbart.functional.spec import block_spec, relative_buckets
from jaxbart.layers.attention import as_cached
from jaxbart.layers.base import Child, Layer, pytree
from jaxbart.layers.basic import basic_layers
from jaxbart.layers.block import Block
from jaxbart.layers.context import Context, Keywords
from jaxbart.layers.replaced import Replaced, holds_replaced
from jaxbart.layers.tracing import call_with_shared_trace


@pytree
class Stack(Layer):
    layers: Any
    embedding_norm: Child | None = None
    final_norm: Child | None = None
    positions: Any = None
    relative_bias: Any = None
    types: Any = None
    reads_positions = True
    remat: Any = staticmethod(jax.checkpoint)

    def __init__(self, params: Params, config: Config, side: Side) -> None:
        layers = [Block(x, block_spec(config, side, i)) for i, x in enumerate(params["layers"])]
        super().__init__(layers=layers, **basic_layers(params, block_spec(config, side)))
        self._config, self._side = config, side

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch source model"] | list[Any] | None = None,
        *,
        mask: MaskLike = None,
        memory_mask: MaskLike = None,
        dropout_key: Array | None = None,
        **keywords: Unpack[Keywords],
    ) -> Float[Array, "*batch query model"]:
        """Add positions to the tokens' embeddings `x`, and run the layers.

        `source` is the encoder's output, or the `memories` of it.
        """
        masks = {"mask": mask, "memory_mask": memory_mask}
        context = Context.of(self, x, dropout_key=dropout_key, **masks, **keywords)
        context = context.with_positions(x)
        first_key, *keys = split_key(context.dropout_key, 1 + len(self.layers))
        x = context.cast(dropout(self._add_positions(x, context), self._config.dropout, first_key))
        context = replace(context, types=None)
        if self.relative_bias is not None:
            buckets = relative_buckets(self._config, self._side)
            context = context.with_relative_bias(self.relative_bias[...], buckets)
        sources = source if isinstance(source, list) else [source] * len(self.layers)
        observed = context.observer.see_states if context.observer else lambda x: x

        # Layers are unrolled, because a scan over stacked weights copies each at every step.
        for layer, memory, key in zip(self.layers, sources, keys, strict=True):
            own = replace(
                context, dropout_key=key, cache=context.cache and context.cache.for_child()
            )
            x = self._run(layer, (observed(x),) if memory is None else (observed(x), memory), own)
        return observed(x if self.final_norm is None else context.cast(self.final_norm(x)))

    def memories(self, source: Array, context: Context) -> list[Any]:
        """What decoding keeps of an encoded `source` for each layer.

        Keys and values are projected ahead only if no user's code sees the source on the way.
        """

        def for_layer(layer: Any) -> Any:
            attention = getattr(layer, "cross_attention", None)
            if isinstance(attention, Replaced) and attention.has_our_call:
                attention = attention.child
            if isinstance(attention, Replaced | None):
                return source
            return as_cached(attention.memory_in(context, source), context)

        return list(map(for_layer, self.layers))

    def _run(self, layer: Any, inputs: tuple[Any, ...], context: Context) -> Array:
        if context.observer is None and not holds_replaced(layer):
            return call_with_shared_trace(layer, inputs, context)

        def run(layer: Child, *inputs: Any) -> Array:
            return layer(*inputs, context=context)

        return (self.remat(run) if context.remat else run)(layer, *inputs)

    def _add_positions(self, x: Array, context: Context) -> Float[Array, "*batch query model"]:
        kind, positions = self._config.stack(self._side).positions, jnp.asarray(context.positions)
        if self.types is not None:
            types = jnp.zeros(x.shape[:-1], int) if context.types is None else context.types
            x = x + embed(self.types[...], types)
        if self.positions is not None:
            x = x + learned_positions(self.positions[...], positions)
        elif kind == "sinusoidal_m2m":
            x = x + m2m_positions(positions, x.shape[-1])
        elif kind in ("sinusoidal", "sinusoidal_halves"):
            x = x + sinusoidal_positions(positions, x.shape[-1], halves=kind == "sinusoidal_halves")
        return x if self.embedding_norm is None else self.embedding_norm(x)
