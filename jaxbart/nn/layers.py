"""Flax modules that hold the parameters of one function each."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxbart import functional
from jaxbart.config import Activation
from jaxbart.functional import BlockSpec
from jaxbart.nn.base import Module


def normal_param(shape: tuple[int, ...], std: float, rngs: nnx.Rngs) -> nnx.Param[Array]:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))


class Linear(Module):
    """x Wᵀ + b, with the weight stored `[out, in]`."""

    def __init__(
        self, inputs: int, outputs: int, *, use_bias: bool = True, std: float = 0.02, rngs: nnx.Rngs
    ) -> None:
        self.weight = normal_param((outputs, inputs), std, rngs)
        if use_bias:
            self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))

    def __call__(self, x: Float[Array, "*rows in"]) -> Float[Array, "*rows out"]:
        return functional.linear(self.params, x)


class LayerNorm(Module):
    def __init__(self, width: int, *, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return functional.layer_norm(self.params, x, epsilon=self.epsilon)


class RmsNorm(Module):
    def __init__(self, width: int, *, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return functional.rms_norm(self.params, x, epsilon=self.epsilon)


def norm_for(spec: BlockSpec, width: int) -> LayerNorm | RmsNorm:
    return (RmsNorm if spec.norm_type == "rms" else LayerNorm)(width, epsilon=spec.norm_epsilon)


class SelfAttention(Module):
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        head_width: int = 0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
    ) -> None:
        linear = partial(Linear, use_bias=use_bias, std=std, rngs=rngs)
        self.heads, inner = heads, heads * head_width or width
        self.query_key_value = linear(width, 3 * inner)
        self.output = linear(inner, width)

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        *,
        mask: Bool[Array, "*#batch #query key"] | None = None,
        causal: bool = False,
    ) -> Float[Array, "*batch query model"]:
        return functional.self_attention(self.params, x, heads=self.heads, mask=mask, causal=causal)


class CrossAttention(Module):
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        head_width: int = 0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
    ) -> None:
        linear = partial(Linear, use_bias=use_bias, std=std, rngs=rngs)
        self.heads, inner = heads, heads * head_width or width
        self.query = linear(width, inner)
        self.key_value = linear(width, 2 * inner)
        self.output = linear(inner, width)

    def memory(self, source: Float[Array, "*batch key model"]) -> functional.KeyValues:
        return functional.project_memory(self.params, source, heads=self.heads)

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch key model"],
        *,
        mask: Bool[Array, "*#batch #query key"] | None = None,
    ) -> Float[Array, "*batch query model"]:
        return functional.cross_attention(self.params, x, self.memory(source), mask=mask)


class FeedForward(Module):
    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = activation
        linear = partial(Linear, use_bias=use_bias, std=std, rngs=rngs)
        if gated:
            self.gate = linear(width, hidden)
        self.expand = linear(width, hidden)
        self.contract = linear(hidden, width)

    def __call__(self, x: Float[Array, "*rows model"]) -> Float[Array, "*rows model"]:
        return functional.feed_forward(self.params, x, activation=self.activation)


class Block(Module):
    """An encoder layer or, with `reads_source`, a decoder layer."""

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
    ) -> None:
        self.spec = spec
        linears: dict[str, Any] = {"use_bias": use_bias, "std": std, "rngs": rngs}
        self.self_attention = SelfAttention(width, spec.heads, head_width=head_width, **linears)
        self.self_attention_norm = norm_for(spec, width)
        if reads_source:
            self.cross_attention = CrossAttention(
                width, spec.heads, head_width=head_width, **linears
            )
            self.cross_attention_norm = norm_for(spec, width)
        self.feed_forward = FeedForward(
            width, hidden, activation=spec.activation, gated=gated, **linears
        )
        self.feed_forward_norm = norm_for(spec, width)

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch source model"] | None = None,
        *,
        mask: Bool[Array, "*#batch #query key"] | None = None,
        memory_mask: Bool[Array, "*#batch #query source"] | None = None,
        dropout_key: Array | None = None,
    ) -> Float[Array, "*batch query model"]:
        output, _ = functional.block(
            self.params,
            x,
            self.spec,
            mask=mask,
            memory=None if source is None else self.cross_attention.memory(source),
            memory_mask=memory_mask,
            dropout_key=dropout_key,
        )
        return output
