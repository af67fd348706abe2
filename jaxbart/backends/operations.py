"""What the layers and the search call. `plain.Backend` describes each operation."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbart.backends.dispatch import backend_for, dispatch
from jaxbart.backends.equations import is_edited
from jaxbart.backends.plain import (
    PLAIN,
    Active,
    Backend,
    Multiplying,
    Scoring,
    as_floats,
    blockwise_attention,
)
from jaxbart.config import NormType
from jaxbart.functional.activations import activate
from jaxbart.functional.int8 import Int8Matrix
from jaxbart.functional.linear import LinearParams
from jaxbart.functional.masks import Mask
from jaxbart.functional.norm import NormParams
from jaxbart.functional.positions import Bias, RelativeBias


@partial(jax.jit, static_argnames="how")
def linear(
    params: LinearParams, x: Float[Array, "*rows in"], active: Active, how: Multiplying
) -> Float[Array, "*rows out"]:
    def fused(backend: Backend, rows: Any, params: LinearParams) -> Array:
        return backend.linear(params, rows[0], rows[1], how)

    def in_two_steps(rows: Any, params: LinearParams) -> Array:
        """The activation's gradient needs its input, which a fused kernel does not keep."""
        product = linear(params, *rows, how._replace(activation=None))
        activated = partial(activate, activation=how.activation)
        if product.dtype != jnp.bfloat16:
            return activated(product)
        # This keeps only the bfloat16 product, and not the activation's steps in float32.
        return jax.checkpoint(lambda y: jnp.bfloat16(activated(jnp.float32(y))))(product)

    if is_edited("linear"):
        return PLAIN.linear(params, x, active, how)
    if how.activation and is_edited(how.activation):
        return in_two_steps((x, active), params)
    return dispatch(fused, (x, active), params, for_derivative=how.activation and in_two_steps)


@partial(jax.jit, static_argnames=("kind", "epsilon"))
def normalize(
    params: NormParams, x: Float[Array, "*rows width"], kind: NormType, epsilon: float
) -> Float[Array, "*rows width"]:
    if is_edited(f"{kind}_norm"):
        return PLAIN.normalize(params, x, kind, epsilon)
    return _with_plain_derivative(lambda on, x, own: on.normalize(own, x, kind, epsilon), x, params)


@partial(jax.jit, static_argnames="scoring")
def attention(
    query: Float[Array, "*#batch heads query width"],
    key: Float[Array, "*#batch groups key width"] | Int8Matrix,
    value: Float[Array, "*#batch groups key width"] | Int8Matrix,
    mask: Mask,
    scoring: Scoring,
    bias: Bias | None = None,
    active: Active = None,
) -> Float[Array, "*batch heads query width"]:
    if is_edited("attention"):
        return PLAIN.attention(query, key, value, mask, scoring, bias)
    table = None
    if isinstance(bias, RelativeBias):
        table, bias = bias.table, replace(bias, table=None)  # type: ignore[arg-type]

    def attend(backend: Backend, rows: Any, table: Any) -> Array:
        query, key, value, mask, bias, active = rows
        bias = bias if table is None else replace(bias, table=table)
        return backend.attention(query, key, value, mask, scoring, bias, active)

    rows = (query, key, value, mask, bias, active)
    mask_axes = replace(
        jax.tree.map(lambda _: 1, mask), allowed=None if mask.allowed is None else 2
    )
    own_axes = (3, 3, 3, mask_axes, 3 if table is None else 1, 1)
    return dispatch(attend, _with_one_batch_shape(rows, own_axes), table, batch_axes=1)


@partial(jax.jit, static_argnames=("scoring", "rate"))
def attention_with_dropout(
    query: Float[Array, "*#batch heads query width"],
    key: Float[Array, "*#batch groups key width"],
    value: Float[Array, "*#batch groups key width"],
    mask: Mask,
    scoring: Scoring,
    bias: Bias | None,
    rate: float,
    dropout_key: Array,
) -> Float[Array, "*batch heads query width"]:
    """No kernel has our dropout, so this is blockwise on every device."""
    block = backend_for(jax.default_backend()).block
    inputs = (query, as_floats(key), as_floats(value), mask, scoring, bias)
    return blockwise_attention(*inputs, block=block, dropout_rate=rate, dropout_key=dropout_key)


@jax.jit
def quantize(x: Float[Array, "*rows width"]) -> Int8Matrix:
    if is_edited("quantize"):
        return PLAIN.quantize(x)
    return _with_plain_derivative(lambda backend, x, _: backend.quantize(x), x)


@jax.jit
def log_sum_exp(logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows"]:
    return _with_plain_derivative(lambda backend, x, _: backend.log_sum_exp(x), logits)


@partial(jax.jit, static_argnames="k")
def top_k(scores: Float[Array, "*rows vocab"], k: int) -> tuple[Array, Array]:
    return _with_plain_derivative(lambda backend, x, _: backend.top_k(x, k), scores)


def _with_plain_derivative(operation: Any, rows: Any, weights: Any = None) -> Any:
    return dispatch(operation, rows, weights, for_derivative=partial(operation, PLAIN))


def _with_one_batch_shape[Tree](arrays: Tree, own_axes: Any) -> Tree:
    """Broadcast the axes that come before each array's last `own_axes`."""
    leaves, structure = jax.tree.flatten(arrays)
    counts = jax.tree.leaves(jax.tree.broadcast(own_axes, arrays))
    pairs = list(zip(leaves, counts, strict=True))
    batch = jnp.broadcast_shapes(*(x.shape[:-count] for x, count in pairs))
    shaped = [jnp.broadcast_to(x, batch + ((1,) * n + x.shape)[-n:]) for x, n in pairs]
    return jax.tree.unflatten(structure, shaped)
