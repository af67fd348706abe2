"""Multi-head attention as Flax modules. `functional.self_attention` describes the arguments."""

from functools import partial
from typing import Unpack

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.cache import Cache, KeyValues
from jaxbart.functional.masks import MaskLike, describe
from jaxbart.functional.multi_head import (
    Scoring,
    apply_cross_attention,
    apply_memory,
    apply_self_attention,
)
from jaxbart.functional.positions import Bias
from jaxbart.nn.base import LinearSettings, Module
from jaxbart.nn.calls import Child, as_projection, call
from jaxbart.nn.layers import Linear


class SelfAttention(Module):
    """A sequence attends to itself. A head is `width / heads` wide, unless `head_width` says."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        head_width: int = 0,
        scaled: bool = True,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        self.heads, self.scaled, self.dropout_rate = heads, scaled, dropout_rate
        self.dtype, inner = settings.get("dtype"), heads * head_width or width
        linear = partial(Linear, use_bias=use_bias, std=std, rngs=rngs, **settings)
        self.query_key_value: Child = linear(width, 3 * inner)
        self.output: Child = linear(inner, width)

    def apply_positions(
        self,
        query: Float[Array, "*batch heads length width"],
        key: Float[Array, "*batch heads length width"],
        positions: Int[Array, "*batch length"],
    ) -> tuple[Array, Array]:
        """Override this to change queries and keys, as rotary positions do.

        It sees each token once, before its key is cached.
        """
        return query, key

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        *,
        mask: MaskLike = None,
        causal: bool = False,
        bias: Bias | None = None,
        positions: Int[Array, "*#batch query"] | None = None,
        cache: Cache | None = None,
        dropout_key: Array | None = None,
        backend: Backend = PLAIN,
    ) -> Float[Array, "*batch query model"]:
        rows, backend = x.shape[:-1], backend.computing_in(self.dtype)
        places = jnp.broadcast_to(jnp.arange(rows[-1]) if positions is None else positions, rows)
        mask = describe(mask, rows, causal=causal)
        return apply_self_attention(
            x,
            Scoring(mask, bias, self.scaled, self.dropout_rate, dropout_key),
            query_key_value=as_projection(self.query_key_value, backend),
            output=as_projection(self.output, backend),
            heads=self.heads,
            apply_positions=lambda query, key: self.apply_positions(query, key, places),
            cache=cache,
            backend=backend,
        )


class CrossAttention(Module):
    """A sequence attends to its source."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        head_width: int = 0,
        scaled: bool = True,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        self.heads, self.scaled, self.dropout_rate = heads, scaled, dropout_rate
        self.dtype, inner = settings.get("dtype"), heads * head_width or width
        linear = partial(Linear, use_bias=use_bias, std=std, rngs=rngs, **settings)
        self.query: Child = linear(width, inner)
        self.key_value: Child = linear(width, 2 * inner)
        self.output: Child = linear(inner, width)

    def memory(
        self, source: Float[Array, "*batch key model"], *, backend: Backend = PLAIN
    ) -> KeyValues:
        """The source's keys and values, which decoding computes once."""
        return apply_memory(source, as_projection(self.key_value, backend), self.heads)

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch key model"] | KeyValues,
        *,
        mask: MaskLike = None,
        dropout_key: Array | None = None,
        backend: Backend = PLAIN,
    ) -> Float[Array, "*batch query model"]:
        backend, described = backend.computing_in(self.dtype), describe(mask, x.shape[:-1])
        if isinstance(source, KeyValues):
            memory = source
        else:
            memory = call(self.memory, source, backend=backend.only(None))
        return apply_cross_attention(
            x,
            memory,
            Scoring(described, None, self.scaled, self.dropout_rate, dropout_key),
            query=as_projection(self.query, backend),
            output=as_projection(self.output, backend),
            backend=backend,
        )
