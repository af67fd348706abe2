"""Back ends for CPUs: the kernels in `native/`, and plain JAX without them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxbart.backends.build import best_instruction_set, load_kernels
from jaxbart.backends.kernels import Kernels
from jaxbart.config import Activation, NormType, Precision
from jaxbart.errors import JaxbartError
from jaxbart.functional.activations import activate
from jaxbart.functional.backend import Backend
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.int8 import ROTATION_BLOCK, Int8Matrix, RotatedMatrix
from jaxbart.functional.linear import LinearParams, Weight, einsum, widen
from jaxbart.functional.masks import Mask
from jaxbart.functional.norm import NormParams
from jaxbart.functional.positions import Bias, dense_bias
from jaxbart.host import cpu_features

_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_FEW_ROWS = 64
_WIDEST_HEAD = 256
_MOST_INT8_INPUTS = 2**15  # With more, a sum of byte products could pass 32 bits.
_LARGEST_K = 64  # The kernel keeps its best by insertion, which suits only a few.


def cpu_backend(precision: Precision) -> "XlaCpuBackend":
    """The kernels, unless they cannot be had or JAXBART_KERNELS is 0."""
    instructions, int8_memory = best_instruction_set(), precision == "int8"
    if not (instructions and load_kernels(instructions)):
        return XlaCpuBackend(int8_memory=int8_memory)
    xla_is_faster = precision == "bfloat16" and "avx512_bf16" in cpu_features()
    return NativeBackend(
        kernels=Kernels(instructions), only_few_rows=xla_is_faster, int8_memory=int8_memory
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class XlaCpuBackend(Backend):
    """Plain JAX, arranged for XLA's CPU back end."""

    def linear(self, params: LinearParams, x: Array, activation: Activation | None = None) -> Array:
        weight = params["weight"]
        if isinstance(weight, tuple) or self.compute_dtype or math.prod(x.shape[:-1]) > _FEW_ROWS:
            return super().linear(params, x, activation)
        weight = widen(weight)
        # XLA repacks a product's right operand on every call, so make that the small one.
        # The barriers keep it from undoing the transposes.
        columns = lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T.astype(weight.dtype))
        product: Array = lax.optimization_barrier(einsum("oi,ir->or", weight, columns))
        return activate(product.T.reshape(*x.shape[:-1], -1) + params.get("bias", 0), activation)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class NativeBackend(XlaCpuBackend):
    """The kernels. They have no gradient, and skip dead rows and masked keys.

    Whatever they cannot take, such as a width that does not fill whole vectors, is left to XLA.

    Attributes:
        kernels: those of the instruction set to use.
        live: the rows to compute; with None, all.
        only_few_rows: leaves products of many rows to XLA, where it has faster instructions.
    """

    kernels: Kernels = field(metadata={"static": True})
    live: Bool[Array, "*rows"] | None = None
    only_few_rows: bool = field(default=False, metadata={"static": True})

    @property
    def skips_padding(self) -> bool:
        return True

    @property
    def skips_long_padding(self) -> bool:
        return not self.only_few_rows

    def only(self, live: Bool[Array, "*rows"] | None) -> "NativeBackend":
        return replace(self, live=live)

    def linear(self, params: LinearParams, x: Array, activation: Activation | None = None) -> Array:
        weight, bias, rows = params["weight"], params.get("bias"), x.shape[:-1]
        too_many = self.only_few_rows and math.prod(rows) > _FEW_ROWS // 2
        if too_many or not self._multiplies(weight, x.shape[-1]):
            return super().linear(params, x, activation)
        assert isinstance(weight, RotatedMatrix) or not isinstance(weight, tuple)
        shapes = [leaf.shape for leaf in jax.tree.leaves((weight, bias))]
        outs = shapes[0][0]
        if shapes[0] != (outs, x.shape[-1]) or not set(shapes[1:]) <= {(outs,), (outs, 1)}:
            raise JaxbartError(f"Rows {x.shape} do not fit a weight and bias of shapes {shapes}.")
        return self.kernels.linear(x, weight, bias, self._live(rows), activation)

    def normalize(self, params: NormParams, x: Array, kind: NormType, epsilon: float) -> Array:
        fits = all(leaf.shape == x.shape[-1:] for leaf in jax.tree.leaves(params))
        if not (fits and x.dtype == jnp.float32 and self._fills_vectors(x.shape[-1])):
            return super().normalize(params, x, kind, epsilon)
        centre = kind != "rms"
        bias = params.get("bias") if centre else None
        return self.kernels.normalize(x, params["scale"], bias, centre=centre, epsilon=epsilon)

    def attention(
        self,
        query: Array,
        key: Array | Int8Matrix,
        value: Array | Int8Matrix,
        mask: Mask,
        *,
        bias: Bias | None = None,
        dropout_rate: float = 0.0,
        dropout_key: Array | None = None,
    ) -> Array:
        if dropout_key is not None or not self._attends(query, key, value):
            stored: Any = (key, value)
            return super().attention(
                query,
                *super().readable(KeyValues(*stored)),
                mask,
                bias=bias,
                dropout_rate=dropout_rate,
                dropout_key=dropout_key,
            )
        batch, heads, queries, _ = query.shape
        keys = jax.tree.leaves(key)[0].shape[-2]
        visible = mask.dense(queries, keys) & self._live((batch, queries))[..., None]
        if bias is not None:
            bias = dense_bias(bias, queries)
            bias = jnp.broadcast_to(
                bias, jnp.broadcast_shapes(bias.shape, (1, heads, queries, keys))
            )
        visible = jnp.broadcast_to(visible, (batch, queries, keys))
        return self.kernels.attention(query, key, value, visible, bias, may_round=self.int8_memory)

    def quantize(self, x: Array) -> Int8Matrix:
        if x.shape[-1] % ROTATION_BLOCK:
            return super().quantize(x)
        return self.kernels.quantize(x)

    def readable(self, stored: KeyValues) -> KeyValues:
        return stored

    def log_sum_exp(self, logits: Array) -> Array:
        return self.kernels.log_sum_exp(logits)

    def top_k(self, scores: Array, k: int) -> tuple[Array, Array]:
        if not 0 < k <= min(_LARGEST_K, scores.shape[-1]):
            return super().top_k(scores, k)
        return self.kernels.top_k(scores, k)

    def _live(self, rows: tuple[int, ...]) -> Bool[Array, "*rows"]:
        """A replaced layer may have rows of another shape, and those are all computed."""
        applies = self.live is not None and self.live.shape == rows
        return jnp.asarray(self.live, bool) if applies else jnp.ones(rows, bool)

    def _fills_vectors(self, width: int) -> bool:
        return (
            self.compute_dtype is None
            and width > 0
            and width % self.kernels.instructions.lanes == 0
        )

    def _multiplies(self, weight: Weight, inputs: int) -> bool:
        if isinstance(weight, RotatedMatrix):
            in_blocks = inputs % ROTATION_BLOCK == 0 and inputs <= _MOST_INT8_INPUTS
            return in_blocks and weight.rotated.dtype == jnp.int8 and self._fills_vectors(inputs)
        is_float = not isinstance(weight, tuple) and weight.dtype.name in _FLOAT_TYPES
        return is_float and self._fills_vectors(inputs)

    def _attends(self, query: Array, key: Array | Int8Matrix, value: Array | Int8Matrix) -> bool:
        keys, values = (x.values if isinstance(x, Int8Matrix) else x for x in (key, value))
        types = ("int8",) if isinstance(key, Int8Matrix) else ("float32", "bfloat16")
        width = query.shape[-1]
        return (
            query.ndim == keys.ndim == 4
            and keys.shape == values.shape == (*query.shape[:2], keys.shape[2], width)
            and keys.dtype == values.dtype
            and keys.dtype.name in types
            and self._fills_vectors(width)
            and width % 8 == 0
            and width <= _WIDEST_HEAD
        )
