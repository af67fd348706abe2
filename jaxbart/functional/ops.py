"""The seam at which faster kernels replace the two operations that take nearly all the time."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Bool, Float

from jaxbart.functional.attention import scaled_dot_product_attention
from jaxbart.functional.linear import LinearParams, linear


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ops:
    """Plain JAX, which runs everywhere and under every transformation."""

    def only(self, live: Bool[Array, "*rows"]) -> "Ops":
        """These operations, free to skip the rows that are not `live`."""
        return self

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
    ) -> Float[Array, "*batch heads query width"]:
        return scaled_dot_product_attention(query, key, value, mask)


PLAIN = Ops()
