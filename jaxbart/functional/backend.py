"""The operations that take the time. `jaxbart.backends` has faster ones for each device."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxbart.config import Activation, NormType
from jaxbart.functional.activations import activate
from jaxbart.functional.attention import scaled_dot_product_attention
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.int8 import Int8Matrix, dequantize, quantize
from jaxbart.functional.linear import LinearParams, Quantized, linear
from jaxbart.functional.masks import Mask
from jaxbart.functional.norm import NormParams, layer_norm, rms_norm
from jaxbart.functional.positions import Bias, dense_bias


def static(default: Any) -> Any:
    return field(default=default, metadata={"static": True})


class Projection(Protocol):
    """A linear layer, as the wiring calls it. A kernel can apply the activation on its way out."""

    def __call__(self, x: Array, /, activation: Activation | None = None) -> Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Backend:
    """Plain JAX, which runs everywhere and under every transformation.

    Attributes:
        compute_dtype: the type of products and of what passes between layers. With None, a
            product runs in its weight's type and gives float32.
        cache_dtype: the type in which decoding keeps keys and values; with None, their own.
        int8_memory: whether decoding keeps a source's keys and values in int8 instead.
        gives_logits: whether products stay in float32, whatever they are computed in.
    """

    compute_dtype: str | None = static(None)
    cache_dtype: str | None = static(None)
    int8_memory: bool = static(False)
    gives_logits: bool = static(False)

    @property
    def skips_padding(self) -> bool:
        """Whether dead rows and masked keys cost nothing in a decoding step."""
        return False

    @property
    def skips_long_padding(self) -> bool:
        """The same, for products of many rows."""
        return False

    def only(self, live: Bool[Array, "*rows"] | None) -> "Backend":
        """This back end, free to skip the rows that are not `live`. With None, all are."""
        return self

    def computing_in(self, dtype: DTypeLike | None) -> Self:
        return self if dtype is None else replace(self, compute_dtype=jnp.dtype(dtype).name)

    def cast(self, x: Array) -> Array:
        return x if self.compute_dtype is None else x.astype(self.compute_dtype)

    def cacheable(self, new: KeyValues) -> KeyValues:
        """Keys and values in the form that a cache keeps, and `attention` then reads."""
        dtype = self.cache_dtype
        return new if dtype is None else KeyValues(*(x.astype(dtype) for x in new))

    def as_memory(self, source: KeyValues) -> KeyValues:
        """The same for a source's, which are most of what a batch's step reads."""
        return jax.tree.map(self.quantize, source) if self.int8_memory else self.cacheable(source)

    def readable(self, stored: KeyValues) -> KeyValues:
        """What `as_memory` gave, in a form that this back end's `attention` takes."""
        dtype = self.cache_dtype or jnp.float32
        return KeyValues(
            *(dequantize(x, dtype) if isinstance(x, Int8Matrix) else x for x in stored)
        )

    def quantize(self, x: Float[Array, "*rows width"]) -> Int8Matrix:
        return quantize(x)

    def linear(
        self,
        params: LinearParams,
        x: Float[Array, "*rows in"],
        activation: Activation | None = None,
    ) -> Float[Array, "*rows out"]:
        if not isinstance(weight := params["weight"], Quantized):
            params = {**params, "weight": jax.tree.map(self.cast, weight)}
        product = activate(linear(params, x), activation)
        return product if self.gives_logits else self.cast(product)

    def normalize(
        self, params: NormParams, x: Float[Array, "*rows width"], kind: NormType, epsilon: float
    ) -> Float[Array, "*rows width"]:
        return (rms_norm if kind == "rms" else layer_norm)(params, x, epsilon=epsilon)

    def attention(
        self,
        query: Float[Array, "*batch heads query width"],
        key: Float[Array, "*batch heads key width"],
        value: Float[Array, "*batch heads key width"],
        mask: Mask,
        *,
        bias: Bias | None = None,
        dropout_rate: float = 0.0,
        dropout_key: Array | None = None,
    ) -> Float[Array, "*batch heads query width"]:
        queries, keys = query.shape[-2], key.shape[-2]
        attended = scaled_dot_product_attention(
            query,
            self.cast(key),
            self.cast(value),
            mask.dense(queries, keys)[..., None, :, :],
            bias=None if bias is None else dense_bias(bias, queries),
            dropout_rate=dropout_rate,
            dropout_key=dropout_key,
        )
        return self.cast(attended)

    def log_sum_exp(self, logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows"]:
        return jax.nn.logsumexp(logits, -1)

    def top_k(self, scores: Float[Array, "*rows vocab"], k: int) -> tuple[Array, Array]:
        """The best scores and their ids, best first; of equal scores, the lower id first."""
        if k == 1:
            return scores.max(-1, keepdims=True), scores.argmax(-1, keepdims=True)
        return jax.lax.top_k(scores, k)


PLAIN = Backend()
