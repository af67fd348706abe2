"""The seam at which kernels, training and tracing replace the operations that take the time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Bool, Float

from jaxbart.functional.attention import scaled_dot_product_attention
from jaxbart.functional.linear import LinearParams, linear


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backend:
    """Plain JAX, which runs everywhere and under every transformation."""

    @property
    def skips_padding(self) -> bool:
        """Whether dead rows and masked keys cost nothing in a decoding step."""
        return False

    @property
    def skips_long_padding(self) -> bool:
        """The same, for products of many rows."""
        return False

    def only(self, live: Bool[Array, "*rows"]) -> "Backend":
        """These operations, free to skip the rows that are not `live`."""
        return self

    def layer[Block: Callable[..., Any]](self, block: Block) -> Block:
        """`block` as a stack calls it. Under an inner jit, all layers share one trace."""
        return _jitted(block)

    def linear(
        self, params: LinearParams, x: Float[Array, "*rows in"]
    ) -> Float[Array, "*rows out"]:
        return linear(params, x)

    def attention(
        self,
        query: Float[Array, "*batch heads query width"],
        key: Float[Array, "*batch heads key width"],
        value: Float[Array, "*batch heads key width"],
        mask: Bool[Array, "*#batch 1 #query key"] | None,
        **extras: Any,
    ) -> Float[Array, "*batch heads query width"]:
        return scaled_dot_product_attention(query, key, value, mask, **extras)


@functools.cache
def _jitted(block: Callable[..., Any]) -> Any:
    return jax.jit(block, static_argnames="spec")


PLAIN = Backend()
