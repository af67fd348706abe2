"""The feed-forward network and the whole layer, as Flax modules."""

from functools import partial
from typing import Any, Unpack

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxbart.config import Activation
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.block import BlockSpec, Sublayer, apply_block
from jaxbart.functional.cache import Cache, KeyValues
from jaxbart.functional.feed_forward import apply_feed_forward
from jaxbart.functional.masks import MaskLike, describe
from jaxbart.functional.positions import Bias
from jaxbart.nn.attention import CrossAttention, SelfAttention
from jaxbart.nn.base import LinearSettings, Module
from jaxbart.nn.calls import Child, as_norm, as_projection, call, has_our_call
from jaxbart.nn.layers import Linear, norm_for


class FeedForward(Module):
    """`functional.feed_forward`, with the children `expand`, `contract` and perhaps `gate`."""

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        self.activation, self.dropout_rate = activation, dropout_rate
        linear = partial(Linear, use_bias=use_bias, std=std, rngs=rngs, **settings)
        if gated:
            self.gate: Child = linear(width, hidden)
        self.expand: Child = linear(width, hidden)
        self.contract: Child = linear(hidden, width)

    def __call__(
        self,
        x: Float[Array, "*rows model"],
        *,
        dropout_key: Array | None = None,
        backend: Backend = PLAIN,
    ) -> Float[Array, "*rows model"]:
        return apply_feed_forward(
            x,
            expand=as_projection(self.expand, backend),
            contract=as_projection(self.contract, backend),
            gate=as_projection(self.gate, backend) if hasattr(self, "gate") else None,
            activation=self.activation,
            dropout_rate=self.dropout_rate,
            dropout_key=dropout_key,
        )


class Block(Module):
    """An encoder layer or, with `reads_source`, a decoder layer. See `functional.block`."""

    def __init__(
        self,
        width: int,
        hidden: int,
        spec: BlockSpec,
        *,
        reads_source: bool = False,
        head_width: int = 0,
        gated: bool = False,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        self._spec, self.dtype = spec, settings.get("dtype")
        linears: dict[str, Any] = {"use_bias": use_bias, "std": std, "rngs": rngs, **settings}
        attention: dict[str, Any] = linears | {
            "head_width": head_width,
            "scaled": spec.scale_attention,
            "dropout_rate": spec.attention_dropout,
        }
        self.self_attention: Child = SelfAttention(width, spec.heads, **attention)
        self.self_attention_norm: Child = norm_for(spec, width, settings)
        if reads_source:
            self.cross_attention: Any = CrossAttention(width, spec.heads, **attention)
            self.cross_attention_norm: Child = norm_for(spec, width, settings)
        self.feed_forward: Child = FeedForward(
            width,
            hidden,
            activation=spec.activation,
            gated=gated,
            dropout_rate=spec.activation_dropout,
            **linears,
        )
        self.feed_forward_norm: Child = norm_for(spec, width, settings)

    @property
    def spec(self) -> BlockSpec:
        """What the block was built from. To change it, change or replace the children."""
        return self._spec

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch source model"] | KeyValues | None = None,
        *,
        mask: MaskLike = None,
        memory_mask: MaskLike = None,
        bias: Bias | None = None,
        positions: Int[Array, "*#batch query"] | None = None,
        cache: Cache | None = None,
        dropout_key: Array | None = None,
        backend: Backend = PLAIN,
    ) -> Float[Array, "*batch query model"]:
        rows, backend = x.shape[:-1], backend.computing_in(self.dtype)

        def sublayer(child: Child, norm: Child, *source: Any, **context: Any) -> Sublayer:
            def function(x: Array, dropout_key: Array | None) -> Array:
                return call(child, x, *source, dropout_key=dropout_key, backend=backend, **context)

            return Sublayer(function, as_norm(norm, backend))

        own = {"mask": describe(mask, rows), "bias": bias, "positions": positions, "cache": cache}
        sublayers = [sublayer(self.self_attention, self.self_attention_norm, **own)]
        if source is not None:
            visible = describe(memory_mask, rows)
            sublayers += [
                sublayer(self.cross_attention, self.cross_attention_norm, source, mask=visible)
            ]
        sublayers += [sublayer(self.feed_forward, self.feed_forward_norm)]
        return apply_block(x, sublayers, self._spec, dropout_key, backend)


def memory_of(layer: Any, source: Float[Array, "*batch source model"], backend: Backend) -> Any:
    """What to give `layer` as its source.

    Keys and values can be projected ahead only if no code of a user's sees the source on the way.
    """
    if has_our_call(layer) and has_our_call(layer.cross_attention):
        return backend.as_memory(call(layer.cross_attention.memory, source, backend=backend))
    return source
