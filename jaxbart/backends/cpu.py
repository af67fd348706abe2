"""Back ends for CPUs: the kernels in `native/`, and plain JAX without them."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxbart.backends.build import best_instruction_set, load_kernels
from jaxbart.backends.kernels import Kernels
from jaxbart.backends.plain import Active, Backend, Multiplying, Scoring, as_floats, cast
from jaxbart.config import NormType
from jaxbart.errors import JaxbartError
from jaxbart.functional.activations import activate
from jaxbart.functional.int8 import ROTATION_BLOCK, Int8Matrix, RotatedMatrix
from jaxbart.functional.linear import AdaptedMatrix, LinearParams, Weight, einsum, widen
from jaxbart.functional.masks import Mask
from jaxbart.functional.norm import NormParams
from jaxbart.functional.positions import Bias, RelativeBias, dense_bias

_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_ATTENTION_BLOCK = 256
_FEW_ROWS = 64
_WIDEST_HEAD = 256
_BFLOAT16_BLOCK = 32  # The inputs that one step of a multiplication in bfloat16 takes.
_MOST_INT8_INPUTS = 2**15  # With more, a sum of byte products could pass 32 bits.
_LARGEST_K = 64  # The kernel keeps its best by insertion, which suits only a few.


def cpu_backend() -> "XlaCpuBackend":
    """The kernels, unless they cannot be had or JAXBART_KERNELS is 0."""
    instructions = best_instruction_set()
    if instructions and load_kernels(instructions):
        return NativeBackend(kernels=Kernels(instructions))
    return XlaCpuBackend()


def has_kernels() -> bool:
    return isinstance(cpu_backend(), NativeBackend)


def limit_threads(most: int) -> None:
    """How many threads each kernel may use from now on, even in programs that are running."""
    if (instructions := best_instruction_set()) and (library := load_kernels(instructions)):
        library.jaxbart_limit_threads(most)


@dataclass(frozen=True, kw_only=True)
class XlaCpuBackend(Backend):
    """Plain JAX, arranged for XLA's CPU back end."""

    block: int = _ATTENTION_BLOCK

    @property
    def portable(self) -> Backend:
        """One that XLA can divide among devices, and `jax.export` can store."""
        return Backend(block=self.block)

    @property
    def differentiable(self) -> Backend:
        return self.portable

    def linear(self, params: LinearParams, x: Array, active: Active, how: Multiplying) -> Array:
        weight = params["weight"]
        if isinstance(weight, tuple) or how.dtype or math.prod(x.shape[:-1]) > _FEW_ROWS:
            return super().linear(params, x, active, how)
        weight = widen(weight)
        # XLA repacks the right operand on every call, so make that the small one.
        # The barriers keep it from undoing the transposes.
        columns = lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T.astype(weight.dtype))
        product: Array = lax.optimization_barrier(einsum("oi,ir->or", weight, columns))
        product = product.T.reshape(*x.shape[:-1], -1) + params.get("bias", 0)
        return cast(activate(product, how.activation), how.result_dtype)


@dataclass(frozen=True, kw_only=True)
class NativeBackend(XlaCpuBackend):
    """The kernels of one instruction set. They skip inactive rows and masked keys.

    Whatever they cannot take, such as a width that does not fill whole vectors, is left to XLA.
    """

    kernels: Kernels
    shares_forward = False

    @property
    def differentiable(self) -> Backend:
        if self.kernels.instructions.has_tiles:  # Without them, XLA's gradient is faster.
            return _Bfloat16Gradients(block=self.block, kernels=self.kernels)
        return self.portable

    def linear(
        self,
        params: LinearParams,
        x: Array,
        active: Active,
        how: Multiplying,
    ) -> Array:
        weight, bias = params["weight"], params.get("bias")
        if isinstance(weight, AdaptedMatrix):
            return _adapted_linear(self, params, x, active, how)
        in_bfloat16 = self.kernels.instructions.has_bfloat16 and _is_bfloat16(weight, x, how)
        if in_bfloat16:
            weight = jnp.asarray(weight, jnp.bfloat16)
        if not self._multiplies(weight, x, how.dtype):
            return super().linear(params, x, active, how)
        assert isinstance(weight, RotatedMatrix) or not isinstance(weight, tuple)
        shapes = [leaf.shape for leaf in jax.tree.leaves((weight, bias))]
        outs = shapes[0][0]
        if shapes[0] != (outs, x.shape[-1]) or not set(shapes[1:]) <= {(outs,), (outs, 1)}:
            raise JaxbartError(f"Rows {x.shape} do not fit a weight and bias of shapes {shapes}.")
        active = jnp.ones(x.shape[:-1], bool) if active is None else active
        y = self.kernels.linear(x, weight, bias, active, how.activation, in_bfloat16)
        return cast(y, how.result_dtype)

    def normalize(self, params: NormParams, x: Array, kind: NormType, epsilon: float) -> Array:
        fits = all(leaf.shape == x.shape[-1:] for leaf in jax.tree.leaves(params))
        if not (fits and _fit_float32(x, params) and self._fills_vectors(x.shape[-1])):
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
        scoring: Scoring,
        bias: Bias | None = None,
        active: Active = None,
    ) -> Array:
        *batch, heads, queries, width = query.shape
        shapes = [jax.tree.leaves(x)[0].shape for x in (key, value)]
        fits = shapes[0] == shapes[1] and shapes[0][-1] == width <= _WIDEST_HEAD
        if not (fits and query.size and _fit_float32(query, key, value)):
            return super().attention(query, key, value, mask, scoring, bias)
        if jax.tree.map(jnp.result_type, key) != jax.tree.map(jnp.result_type, value) or (
            jax.tree.leaves(key)[0].dtype == jnp.float16
        ):
            key, value = jnp.float32(as_floats(key)), jnp.float32(as_floats(value))
        groups, keys = shapes[0][-3:-1]
        visible = mask.dense(queries, keys) & (True if active is None else active[..., None])

        def rows_of(x: Array, *shape: int) -> Array:
            return jnp.broadcast_to(x, (*batch, *shape)).reshape(-1, *shape)

        visible = rows_of(visible, queries, keys)
        if isinstance(bias, RelativeBias) and bias.table.shape[1] == heads == groups:
            own, theirs = rows_of(bias.query_positions, queries), rows_of(bias.key_positions, keys)
            bias = replace(bias, query_positions=own, key_positions=theirs)
        elif bias is not None:
            bias = rows_of(dense_bias(bias, queries), heads, queries, keys)
            bias = bias.reshape(len(visible), groups, -1, keys)

        def whole_vectors(x: Any) -> Any:
            if isinstance(x, Int8Matrix):
                return Int8Matrix(whole_vectors(x.values), x.scale.reshape(-1, groups, keys, 1))
            padding = -width % max(self.kernels.instructions.lanes, 8)
            x = x.reshape(len(visible), groups, -1, width)
            return jnp.pad(x, [(0, 0)] * 3 + [(0, padding)])

        # Without VNNI a bit is lost, which is worth it only where attention is much of the work.
        instructions = self.kernels.instructions
        pays = instructions.has_vnni or (scoring.is_long and instructions.machine == "x86_64")
        attended = self.kernels.attention(
            whole_vectors(query),
            whole_vectors(key),
            whole_vectors(value),
            jnp.tile(visible, (1, heads // groups, 1)),
            bias,
            None if mask.key_segments is None else rows_of(mask.key_segments, keys),
            scale=scoring.scale,
            soft_cap=scoring.soft_cap,
            may_round=scoring.precision == "int8" and pays,
        )
        return cast(attended[..., :width].reshape(query.shape), scoring.dtype)

    def quantize(self, x: Array) -> Int8Matrix:
        if x.shape[-1] % ROTATION_BLOCK or x.dtype != jnp.float32:
            return super().quantize(x)
        return self.kernels.quantize(x)

    def log_sum_exp(self, logits: Array) -> Array:
        return self.kernels.log_sum_exp(logits)

    def top_k(self, scores: Array, k: int) -> tuple[Array, Array]:
        if not 0 < k <= min(_LARGEST_K, scores.shape[-1]) or scores.dtype != jnp.float32:
            return super().top_k(scores, k)
        return self.kernels.top_k(scores, k)

    def _fills_vectors(self, width: int) -> bool:
        return width > 0 and width % self.kernels.instructions.lanes == 0

    def _multiplies(self, weight: Weight, x: Array, dtype: str | None) -> bool:
        inputs = x.shape[-1]
        if not (self._fills_vectors(inputs) and _fit_float32(x, weight)):
            return False
        if isinstance(weight, RotatedMatrix):
            in_blocks = inputs % ROTATION_BLOCK == 0 and inputs <= _MOST_INT8_INPUTS
            return in_blocks and weight.rotated.dtype == jnp.int8
        if isinstance(weight, tuple) or weight.dtype.name not in _FLOAT_TYPES:
            return False
        return dtype in (None, "float32", weight.dtype.name)


@dataclass(frozen=True, kw_only=True)
class _Bfloat16Gradients(Backend):
    """Plain JAX, but for linear layers in bfloat16, whose gradients run in the kernels too."""

    kernels: Kernels

    def linear(self, params: LinearParams, x: Array, active: Active, how: Multiplying) -> Array:
        weight = params["weight"]
        if isinstance(weight, AdaptedMatrix):
            return _adapted_linear(self, params, x, active, how)
        if not _is_bfloat16(weight, x, how):
            return super().linear(params, x, active, how)
        rows = jnp.bfloat16(x).reshape(-1, x.shape[-1])
        y = _multiply_bfloat16(self.kernels, rows, jnp.bfloat16(weight))
        y = y.reshape(*x.shape[:-1], -1) + params.get("bias", 0)
        return cast(activate(y, how.activation), how.result_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply_bfloat16(kernels: Kernels, x: Array, weight: Array) -> Array:
    """x Wᵀ, for two bfloat16 matrices."""
    return kernels.linear(x, weight, None, jnp.ones(len(x), bool), None, in_bfloat16=True)


def _keep_operands(kernels: Kernels, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _multiply_bfloat16(kernels, x, weight), (x, weight)


def _gradients(kernels: Kernels, operands: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    rows, outs = dy.shape
    x, weight, dy = (
        jnp.pad(jnp.bfloat16(matrix), [(0, -size % _BFLOAT16_BLOCK) for size in matrix.shape])
        for matrix in (*operands, dy)
    )
    dx = _multiply_bfloat16(kernels, dy, kernels.transpose(weight))
    dw = _multiply_bfloat16(kernels, kernels.transpose(dy), kernels.transpose(x))
    return jnp.bfloat16(dx[:rows]), jnp.bfloat16(dw[:outs])


_multiply_bfloat16.defvjp(_keep_operands, _gradients)


def _adapted_linear(
    backend: Backend, params: LinearParams, x: Array, active: Active, how: Multiplying
) -> Array:
    """A linear layer with LoRA, as three of the back end's own."""
    weight = params["weight"]
    assert isinstance(weight, AdaptedMatrix)
    base, down, up = weight
    multiply = functools.partial(backend.linear, active=active, how=Multiplying(dtype=how.dtype))
    change = multiply({"weight": up}, multiply({"weight": down}, x))
    y = multiply({**params, "weight": base}, x) + change
    return cast(activate(y, how.activation), how.result_dtype)


def _is_bfloat16(weight: Weight, x: Array, how: Multiplying) -> bool:
    """Whether a linear layer is computed in bfloat16, on whole blocks of inputs."""
    if isinstance(weight, tuple) or not x.size or x.shape[-1] % _BFLOAT16_BLOCK:
        return False
    return (how.dtype or weight.dtype.name) == "bfloat16"


def _fit_float32(*trees: Any) -> bool:
    """The kernels compute in float32, which would lose the precision of float64."""
    return all(leaf.dtype != jnp.float64 for leaf in jax.tree.leaves(trees))
