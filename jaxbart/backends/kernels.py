"""The kernels in `native/` as functions of arrays. They check nothing: `cpu.py` does that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Bool, Float, Int

from jaxbart.backends.build import target_name
from jaxbart.backends.compiler import InstructionSet
from jaxbart.config import Activation
from jaxbart.functional.int8 import ROTATION_BLOCK, Int8Matrix, Quantized, RotatedMatrix
from jaxbart.functional.positions import RelativeBias, dense_bias

# As `Activation` in elementwise.h numbers them.
_ACTIVATIONS = {None: 0, "gelu": 1, "gelu_new": 2, "relu": 3, "silu": 4, "swish": 4}
_QUARTET = 4


def _floats(array: Array | None) -> Array:
    """An empty array stands for none."""
    return jnp.zeros(0, jnp.float32) if array is None else array.astype(jnp.float32)


def _values_and_scale(matrix: Array | Quantized) -> tuple[Array, Array]:
    values, scale = matrix if isinstance(matrix, Quantized) else (matrix, None)
    return values, _floats(scale)


def _result(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _relative_bias_arrays(bias: RelativeBias, lanes: int) -> list[Array]:
    """As `RelativeBias` in heads.h has them."""
    reach, queries = bias.buckets.max_distance + lanes, bias.query_positions
    table = bias.at(jnp.arange(reach, -reach - 1, -1)[None])[:, 0]
    # Counting on keeps the last group a run of consecutive positions.
    filler = queries[:, -1:] + 1 + jnp.arange(-queries.shape[1] % lanes)
    return [_floats(table), jnp.int32(jnp.hstack([queries, filler])), jnp.int32(bias.key_positions)]


@dataclass(frozen=True)
class Kernels:
    """Those of one instruction set, which `load_kernels` has registered with XLA."""

    instructions: InstructionSet

    def _kernel(self, name: str, results: Any) -> Callable[..., Any]:
        return jax.ffi.ffi_call(target_name(name, self.instructions), results)

    def linear(
        self,
        x: Float[Array, "*rows in"],
        weight: Float[Array, "out in"] | RotatedMatrix,
        bias: Float[Array, " out"] | None,
        live: Bool[Array, "*rows"],
        activation: Activation | None,
        in_bfloat16: bool = False,
    ) -> Float[Array, "*rows out"]:
        """`in_bfloat16` rounds `x` too. It takes bfloat16 weights and a multiple of 32 inputs."""
        values, scale = _values_and_scale(weight)
        arrays = jnp.bfloat16(x) if in_bfloat16 else _floats(x), values, scale, _floats(bias), live
        call = self._kernel("linear", _result(*live.shape, len(values)))
        return call(*arrays, activation=np.int32(_ACTIVATIONS[activation]))

    def transpose(self, x: BFloat16[Array, "rows columns"]) -> BFloat16[Array, "columns rows"]:
        """Both sizes are multiples of 32."""
        return self._kernel("transpose", _result(*x.shape[::-1], dtype=x.dtype))(x)

    def attention(
        self,
        query: Float[Array, "batch heads query width"],
        key: Float[Array, "batch heads key width"] | Int8Matrix,
        value: Float[Array, "batch heads key width"] | Int8Matrix,
        visible: Bool[Array, "batch query key"],
        bias: Float[Array, "#batch heads query key"] | RelativeBias | None,
        key_segments: Int[Array, "batch key"] | None,
        *,
        scale: float,
        soft_cap: float = 0.0,
        may_round: bool = False,
    ) -> Float[Array, "batch heads query width"]:
        """With `may_round`, float32 keys and values are rounded to bytes, which needs x86.

        They are rounded in blocks that begin anew with each of the `key_segments`.
        """
        queries, width = query.shape[-2:]
        is_float32 = not isinstance(key, Int8Matrix) and key.dtype == jnp.float32
        in_bytes = may_round and is_float32 and width == ROTATION_BLOCK and not soft_cap
        are_few = queries <= 2 * _QUARTET and not in_bytes
        group_size = _QUARTET if are_few else self.instructions.lanes

        def in_groups(array: Array) -> Float[Array, "*batch groups key group_size"]:
            padding = [(0, 0)] * (array.ndim - 2) + [(0, -queries % group_size), (0, 0)]
            shape = (*array.shape[:-2], -1, group_size, array.shape[-1])
            return jnp.pad(array, padding).reshape(shape).swapaxes(-1, -2)

        relative = [_floats(None)] * 3
        if isinstance(bias, RelativeBias) and not are_few:
            relative, bias = _relative_bias_arrays(bias, group_size), None
        bias = None if bias is None else in_groups(dense_bias(bias, queries))

        # These transposes cancel those that split and merge the heads.
        query = _floats(query).swapaxes(1, 2)
        attended: Array = self._kernel("attention", _result(*query.shape))(
            query,
            *_values_and_scale(key),
            *_values_and_scale(value),
            in_groups(visible),
            _floats(bias),
            *relative,
            jnp.int32(key_segments) if in_bytes and key_segments is not None else _floats(None),
            scale=np.float32(scale),
            soft_cap=np.float32(soft_cap),
            in_bytes=np.bool_(in_bytes),
        )
        return attended.swapaxes(1, 2)

    def normalize(
        self,
        x: Float[Array, "*rows width"],
        scale: Float[Array, " width"],
        bias: Float[Array, " width"] | None,
        *,
        centre: bool,
        epsilon: float,
    ) -> Float[Array, "*rows width"]:
        call = self._kernel("normalize", _result(*x.shape))
        arrays = map(_floats, (x, scale, bias))
        return call(*arrays, centre=np.bool_(centre), epsilon=np.float32(epsilon))

    def quantize(self, x: Float[Array, "*rows width"]) -> Int8Matrix:
        results = _result(*x.shape, dtype=jnp.int8), _result(*x.shape[:-1], 1)
        return Int8Matrix(*self._kernel("quantize", results)(_floats(x)))

    def log_sum_exp(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows"]:
        return self._kernel("log_sum_exp", _result(*x.shape[:-1]))(_floats(x))

    def top_k(
        self, x: Float[Array, "*rows size"], k: int
    ) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]:
        results = _result(*x.shape[:-1], k), _result(*x.shape[:-1], k, dtype=jnp.int32)
        best, places = self._kernel("top_k", results)(_floats(x))
        return best, places
