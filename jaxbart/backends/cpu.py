"""Products and attention for CPUs: the kernels in `native/`, and plain JAX without them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import Backend
from jaxbart.functional.linear import Int8Matrix, LinearParams, contract, widen

_QUARTET = 4
_WIDEST_HEAD = 256
_FEW_ROWS = 64
_WEIGHT_TYPES = ("float32", "float16", "bfloat16", "int8")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class XlaCpuBackend(Backend):
    """Plain JAX, arranged for XLA's CPU back end."""

    def linear(self, params: LinearParams, x: Array) -> Array:
        weight = params["weight"]
        if isinstance(weight, Int8Matrix) or math.prod(x.shape[:-1]) > _FEW_ROWS:
            return super().linear(params, x)
        weight = widen(weight)
        # XLA repacks a product's right operand on every call, so make that the small one.
        # The barriers keep it from undoing the transposes.
        columns = lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T.astype(weight.dtype))
        product: Array = lax.optimization_barrier(contract("oi,ir->or", weight, columns))
        return product.T.reshape(*x.shape[:-1], -1) + params.get("bias", 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NativeBackend(XlaCpuBackend):
    """The kernels. They have no gradient, and skip dead rows and masked keys."""

    live: Bool[Array, "*rows"] | None = None
    lanes: int = field(default=8, metadata={"static": True})  # Floats in a vector.
    # Where XLA has faster instructions, it keeps the products that arithmetic limits.
    only_few_rows: bool = field(default=False, metadata={"static": True})

    @property
    def skips_padding(self) -> bool:
        return True

    @property
    def skips_long_padding(self) -> bool:
        return not self.only_few_rows

    def only(self, live: Bool[Array, "*rows"]) -> "NativeBackend":
        return replace(self, live=live)

    def linear(self, params: LinearParams, x: Array) -> Array:
        weight = params["weight"]
        values, scale = weight if isinstance(weight, Int8Matrix) else (weight, jnp.zeros(0))
        rows, bias = x.shape[:-1], params.get("bias", jnp.zeros(len(values)))
        too_many = self.only_few_rows and math.prod(rows) > _FEW_ROWS // 2
        if too_many or x.shape[-1] % (2 * self.lanes) or values.dtype.name not in _WEIGHT_TYPES:
            return super().linear(params, x)
        if x.shape[-1] != values.shape[1] or bias.shape != values.shape[:1]:
            raise JaxbartError(
                f"Rows {x.shape} do not fit weights {values.shape} and {bias.shape}."
            )
        live = jnp.ones(rows, bool) if self.live is None else self.live
        result = jax.ShapeDtypeStruct((*rows, len(values)), jnp.float32)
        floats = [array.astype(jnp.float32) for array in (x, scale, bias)]
        call = jax.ffi.ffi_call(f"jaxbart_linear_{self.lanes}", result)
        return call(floats[0], values, *floats[1:], live)

    def attention(
        self, query: Array, key: Array, value: Array, mask: Array | None, **extras: Any
    ) -> Array:
        batch, _, queries, width = query.shape
        if extras or width % self.lanes or width > _WIDEST_HEAD:
            return super().attention(query, key, value, mask, **extras)
        keys = key.shape[-2]
        visible = jnp.broadcast_to(True if mask is None else mask, (batch, 1, queries, keys))[:, 0]
        if self.live is not None:
            visible &= self.live[..., None]
        # The kernel takes queries in groups, and reads a group's mask for one key as one word.
        group = _QUARTET if queries <= 2 * _QUARTET else self.lanes
        visible = jnp.pad(visible, ((0, 0), (0, -queries % group), (0, 0)))
        visible = visible.reshape(batch, -1, group, keys).swapaxes(-1, -2)
        result = jax.ShapeDtypeStruct(query.shape, jnp.float32)
        call = jax.ffi.ffi_call(f"jaxbart_attention_{self.lanes}", result)
        return call(query.astype(jnp.float32), key, value, visible)
