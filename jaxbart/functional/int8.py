"""Int8 matrices: plain, or rotated so that a few outlier features do not swamp the rest."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8

ROTATION_BLOCK = 64


class Int8Matrix(NamedTuple):
    """A quantised matrix, which stands for `values * scale`. `linear` and `embed` take it.

    Attributes:
        values: whole numbers from -127 to 127.
        scale: one factor for each row.

    Examples:
        >>> matrix = Int8Matrix(jnp.int8([[2, -4]]), jnp.array([[0.5]]))
        >>> embed(matrix, jnp.array([0])).tolist()
        [[1.0, -2.0]]
    """

    values: Int8[Array, "*rows width"]
    scale: Float[Array, "*rows 1"]


class RotatedMatrix(NamedTuple):
    """A matrix stored as `rotate(rotated * scale)`. A model loaded in int8 has these weights."""

    rotated: Int8[Array, "*rows width"]
    scale: Float[Array, "*rows 1"]

    @property
    def values(self) -> Float[Array, "*rows width"]:
        """So that, as for an `Int8Matrix`, the matrix is `values * scale`."""
        return rotate(self.rotated.astype(jnp.float32))


Quantized = Int8Matrix | RotatedMatrix


def rotate(x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    """Multiply each block of 64 features by a normalised Hadamard matrix.

    That spreads a large feature over its block, so a row needs a smaller scale and loses less to
    rounding. The matrix is orthogonal and symmetric: rotating both vectors leaves their dot
    product unchanged, and rotating twice gives `x` back. If 64 does not divide the width, the
    block size is the largest power of two that does.
    """
    size = math.gcd(x.shape[-1], ROTATION_BLOCK)
    blocks = x.reshape(-1, size)
    return jnp.dot(blocks, hadamard(size), precision=lax.Precision.HIGHEST).reshape(x.shape)


def hadamard(size: int) -> Float[np.ndarray, "size size"]:
    index = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(index[:, None] & index)
    return (signs / math.sqrt(size)).astype(np.float32)


def quantize(matrix: Float[Array, "*rows width"]) -> Int8Matrix:
    """Round each row to int8 with a scale of its own, so that rows never affect one another.

    Args:
        matrix: floats. The largest magnitude in each row becomes 127.

    Examples:
        >>> quantize(jnp.array([[1.0, -0.25]])).values.tolist()
        [[127, -32]]
    """
    scale = abs(matrix).max(-1, keepdims=True).clip(min=1e-30) / 127
    return Int8Matrix((matrix / scale).round().astype("int8"), scale)


def quantize_rotated(matrix: Float[Array, "*rows width"]) -> RotatedMatrix:
    """Rotate each row, and then round it as `quantize` does."""
    return RotatedMatrix(*quantize(rotate(matrix)))


def dequantize(matrix: Quantized, dtype: DTypeLike = jnp.float32) -> Float[Array, "*rows width"]:
    """The floats that `matrix` stands for, as `dtype`."""
    # Whole numbers are rotated before they are scaled, so a block of 64 sums exactly in any order.
    return (matrix.values * matrix.scale).astype(dtype)
