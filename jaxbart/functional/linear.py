"""Linear maps and embeddings, with float32, bfloat16 or int8 weights."""

from functools import partial
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int8


class Int8Matrix(NamedTuple):
    """A matrix stored as `values * scale`, with one scale for each row."""

    values: Int8[Array, "*rows width"]
    scale: Float[Array, "*rows 1"]


Weight = Float[Array, "out in"] | Int8Matrix


class LinearParams(TypedDict):
    weight: Weight
    bias: NotRequired[Float[Array, " out"]]


def quantize(matrix: Float[Array, "*rows width"]) -> Int8Matrix:
    """Round each row to int8 on a scale of its own, so that rows never affect one another."""
    scale = abs(matrix).max(-1, keepdims=True).clip(min=1e-30) / 127
    return Int8Matrix((matrix / scale).round().astype("int8"), scale)


def linear(params: LinearParams, x: Float[Array, "*rows in"]) -> Float[Array, "*rows out"]:
    """x Wᵀ + b. The product runs in the weight's precision; the sum and result are float32."""
    weight = params["weight"]
    if isinstance(weight, Int8Matrix):
        rows = quantize(x)
        product = contract("...i,oi->...o", rows.values, weight.values)
        return product * (rows.scale * weight.scale[:, 0]) + params.get("bias", 0)
    weight = widen(weight)
    return contract("...i,oi->...o", x.astype(weight.dtype), weight) + params.get("bias", 0)


def widen(weight: Array) -> Array:
    """Float16 is only a way to store float32 weights that fit it exactly."""
    return weight.astype(jnp.float32) if weight.dtype == jnp.float16 else weight


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum that sums in 32 bits, and keeps accelerators from rounding float32 inputs."""
    if left.dtype == jnp.bfloat16:
        return _contract_bfloat16(subscripts, left, right)
    total = jnp.promote_types(left.dtype, jnp.int32 if left.dtype == jnp.int8 else jnp.float32)
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=total)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _contract_bfloat16(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


@_contract_bfloat16.defjvp
def _narrow_derivative(subscripts: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A float32 result would otherwise make a GPU run the backward products in float32."""
    _, tangent = jax.jvp(partial(jnp.einsum, subscripts), primals, tangents)
    return _contract_bfloat16(subscripts, *primals), tangent.astype(jnp.float32)


def embed(table: Weight, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
    """The table's rows for `ids`. Compiled code cannot raise, so an id outside it gives NaN."""

    def rows_of(array: Array) -> Array:
        return jnp.asarray(array).at[ids].get(mode="fill", wrap_negative_indices=False)

    if isinstance(table, Int8Matrix):
        return rows_of(table.values) * rows_of(table.scale)
    return rows_of(table).astype(jnp.promote_types(table.dtype, jnp.float32))
