"""Whether an attention kernel works depends on the card and its libraries, so it is tried."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.backends.accelerator import AcceleratorBackend
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.masks import Mask

_LENGTH = 128
_TOLERANCE = 0.05  # Of the largest value. Rounding to bfloat16 stays well below it.


@functools.cache
def kernel_works(backend: AcceleratorBackend, head_width: int) -> bool:
    """Whether the one kernel that `backend` turns on runs here, and agrees with plain JAX."""
    try:
        with jax.core.eval_context():  # A back end may be chosen inside a caller's jit.
            if all(_agrees(backend, head_width, *case) for case in _cases(backend)):
                return True
        reason = "its results are wrong"
    except Exception as error:  # Each compiler and library has its own.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    kind = "decoding steps" if backend.fuses_steps else "whole sequences"
    warnings.warn(
        f"The attention kernel for {kind} does not work on this device ({reason}), so a slower "
        "form is used. JAXBART_KERNELS=0 chooses that without trying.",
        stacklevel=1,
    )
    return False


def _cases(backend: AcceleratorBackend) -> Iterator[tuple[int, int, Mask]]:
    """Numbers of queries and keys, and a mask, for each way in which the kernel is called."""
    places = np.arange(_LENGTH)[None]
    padded: Any = places < [[_LENGTH - 3], [5]]
    if backend.fuses_steps:
        for beams in (1, 4):
            ancestry: Any = padded[:, None, :-1] & (places[:, :-1] % beams == np.c_[:beams])
            yield beams, _LENGTH, Mask(key_segments=padded)
            yield beams, _LENGTH - 1, Mask(allowed=ancestry)
    else:
        segments = padded * (1 if backend.pads_at_end else 1 + places // 50)
        for causal in (False, True):
            yield _LENGTH, _LENGTH, Mask(segments, segments, causal=causal)


def _agrees(backend: AcceleratorBackend, width: int, queries: int, keys: int, mask: Mask) -> bool:
    random = np.random.default_rng(0)
    shapes = [(2, 2, length, width) for length in (queries, keys, keys)]
    inputs = [random.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]

    def results(chosen: Backend) -> list[np.ndarray]:
        def attend(query: Array, key: Array, value: Array) -> Array:
            sees_any = mask.dense(queries, keys).any(-1)[:, None, :, None]
            return jnp.float32(chosen.attention(query, key, value, mask)) * sees_any

        def with_gradients(*inputs: Array) -> list[Array]:
            output, backward = jax.vjp(attend, *inputs)
            return [output, *backward(output)]

        found = jax.jit(attend if backend.pads_at_end else with_gradients)(*inputs)
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(found)]

    pairs = zip(results(backend), results(PLAIN), strict=True)
    return all(abs(ours - plain).max() <= _TOLERANCE * abs(plain).max() for ours, plain in pairs)
