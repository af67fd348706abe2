"""The operations that take the time, in plain JAX. Each device's back end overrides some."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxbart.config import Activation, NormType, Precision
from jaxbart.functional import attention, int8, norm
from jaxbart.functional.activations import activate
from jaxbart.functional.int8 import Int8Matrix, Quantized, dequantize
from jaxbart.functional.linear import LinearParams, linear
from jaxbart.functional.masks import Mask
from jaxbart.functional.norm import NormParams
from jaxbart.functional.positions import Bias, dense_bias

# The rows whose results will be read, or None for all. The others may come out as anything finite.
Active = Bool[Array, "*rows"] | None


class Multiplying(NamedTuple):
    """The static settings of a linear layer.

    Attributes:
        dtype: what to compute in; with None, the weight's type.
        result_dtype: with None, float32.
    """

    activation: Activation | None = None
    dtype: str | None = None
    result_dtype: str | None = None


class Scoring(NamedTuple):
    """The static settings of attention.

    Attributes:
        scale, soft_cap: multiply the scores, and then cap them if not 0.
        dtype: what to compute in and return; with None, the keys' type and float32.
        precision: of the model's weights. A kernel may round its inputs as far as that.
        is_long: whether all of the model's sources are long, whichever of them share a batch.
    """

    scale: float
    soft_cap: float = 0.0
    dtype: str | None = None
    precision: Precision = "float32"
    is_long: bool = False


def cast(x: Array, dtype: str | None) -> Array:
    return x if dtype is None else x.astype(dtype)


def as_floats(stored: Array | Int8Matrix) -> Array:
    """Keys or values, however a cache keeps them."""
    return dequantize(stored, jnp.bfloat16) if isinstance(stored, Int8Matrix) else stored


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Runs on every device and under every transformation.

    Attributes:
        block: the most queries whose attention scores are in memory at once.
    """

    block: int = 128
    # Whether, under `grad`, results come from `differentiable` too.
    shares_forward: ClassVar[bool] = True

    @property
    def differentiable(self) -> "Backend":
        """The fastest back end for this device whose operations have reverse-mode gradients."""
        return self

    def linear(
        self,
        params: LinearParams,
        x: Float[Array, "*rows in"],
        active: Active,
        how: Multiplying,
    ) -> Float[Array, "*rows out"]:
        if not isinstance(weight := params["weight"], Quantized):
            params = {**params, "weight": jax.tree.map(lambda x: cast(x, how.dtype), weight)}
        return cast(activate(linear(params, x), how.activation), how.result_dtype)

    def normalize(
        self, params: NormParams, x: Float[Array, "*rows width"], kind: NormType, epsilon: float
    ) -> Float[Array, "*rows width"]:
        return (norm.rms_norm if kind == "rms" else norm.layer_norm)(params, x, epsilon=epsilon)

    def attention(
        self,
        query: Float[Array, "*batch heads query width"],
        key: Float[Array, "*batch groups key width"] | Int8Matrix,
        value: Float[Array, "*batch groups key width"] | Int8Matrix,
        mask: Mask,
        scoring: Scoring,
        bias: Bias | None = None,
        active: Active = None,
    ) -> Float[Array, "*batch heads query width"]:
        key, value = as_floats(key), as_floats(value)
        return blockwise_attention(query, key, value, mask, scoring, bias, block=self.block)

    def quantize(self, x: Float[Array, "*rows width"]) -> Int8Matrix:
        return int8.quantize(x)

    def log_sum_exp(self, logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows"]:
        return jax.nn.logsumexp(logits, -1)

    def top_k(self, scores: Float[Array, "*rows vocab"], k: int) -> tuple[Array, Array]:
        """The best scores and their ids, best first; of equal scores, the lower id first."""
        if k == 1:
            return scores.max(-1, keepdims=True), jnp.int32(scores.argmax(-1, keepdims=True))
        best, ids = lax.top_k(scores, k)
        return best, ids


PLAIN = Backend()


def blockwise_attention(
    query: Float[Array, "*batch heads query width"],
    key: Float[Array, "*batch groups key width"],
    value: Float[Array, "*batch groups key width"],
    mask: Mask,
    scoring: Scoring,
    bias: Bias | None = None,
    *,
    block: int,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch heads query width"]:
    """Attention for one block of queries at a time (Rabe and Staats 2021).

    Its memory grows linearly with length, because the gradient computes each block again.
    """
    queries, keys = query.shape[-2], key.shape[-2]
    # A length that `jax.export` leaves open cannot be divided.
    blocks = math.ceil(queries / block) if isinstance(queries, int) else 1
    size, dtype = -(-queries // blocks), scoring.dtype or key.dtype
    if blocks > 1:
        # The blocks' gradients for these are summed in their type, where bfloat16 would drift.
        key, value = (x.astype(jnp.promote_types(dtype, jnp.float32)) for x in (key, value))

    def attend(start: Array | int) -> Array:
        own_key = dropout_key
        if dropout_key is not None and blocks > 1:
            own_key = jax.random.fold_in(dropout_key, start)
        attended = attention.grouped_query_attention(
            lax.dynamic_slice_in_dim(query, start, size, axis=-2),
            key.astype(dtype),
            value.astype(dtype),
            mask.dense(size, keys, start),
            bias=None if bias is None else dense_bias(bias, size, start),
            scale=scoring.scale,
            cap=scoring.soft_cap,
            dropout_rate=dropout_rate,
            dropout_key=own_key,
        )
        return cast(attended, scoring.dtype)

    if blocks == 1:
        # With so few keys, keeping the scores for the gradient costs little.
        has_few_keys = isinstance(keys, int) and keys <= block
        return attend(0) if has_few_keys else jax.checkpoint(attend)(0)
    # Where blocks do not divide the queries, the last overlaps the one before it.
    starts = jnp.minimum(jnp.arange(blocks) * size, queries - size)
    *first, last = lax.map(jax.checkpoint(attend, prevent_cse=False), starts)
    return jnp.concatenate([*first, last[..., blocks * size - queries :, :]], axis=-2)
