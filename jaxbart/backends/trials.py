"""Whether an attention kernel works depends on the card and its libraries, so it is tried."""

import functools
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.backends.plain import PLAIN, Scoring
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import RelativeBias, RelativeBuckets

# Kernels read tiles of 128 keys. These inputs end in the third, the second and the first tile, so
# that both the softmax across tiles and the skipping of tiles are tried.
_KEYS, _LENGTHS = 301, (298, 130, 5)
_HEADS, _BEAMS, _BUCKETS = 4, 4, 32
_TOLERANCE = 0.05  # Of the largest value. Rounding to bfloat16 stays well below it.


class HasKernel(Protocol):
    @property
    def platform(self) -> str: ...

    @property
    def fused_attention(self) -> Callable[..., Array]: ...


class Trial(NamedTuple):
    """One kind of attention, on random inputs of ragged lengths."""

    queries: int
    mask: Mask
    groups: int = 2
    has_bias: bool = False
    soft_cap: float = 0.0

    def inputs(self, width: int) -> list[Any]:
        """The query, key, value and any table of biases, as float32 that bfloat16 holds exactly."""
        cached = (len(_LENGTHS), self.groups, _KEYS, width)
        shapes = [(len(_LENGTHS), _HEADS, self.queries, width), cached, cached, (_BUCKETS, _HEADS)]
        random = np.random.default_rng(0)
        arrays = [random.standard_normal(shape) for shape in shapes[: 3 + self.has_bias]]
        arrays[0] *= 2  # Sharper weights, so that a mistake is not averaged away over many keys.
        return [np.float32(x.astype(jnp.bfloat16)) for x in arrays]

    def run(
        self, attention: Callable[..., Array], query: Array, key: Array, value: Array, *table: Array
    ) -> Array:
        """`attention(query, key, value, mask, bias)`, and 0 for the queries that see no key."""
        # As in real use, the compiler must not know the mask and the positions.
        places: Any = np.tile(np.arange(_KEYS), (len(_LENGTHS), 1))
        mask, places = jax.lax.optimization_barrier((self.mask, places))
        bias = None
        if self.has_bias:
            buckets = RelativeBuckets(_BUCKETS, 128, bidirectional=True)
            bias = RelativeBias(table[0], places[:, : self.queries], places, buckets)
        sees_any = mask.dense(self.queries, _KEYS).any(-1)[:, None, :, None]
        return jnp.float32(attention(query, key, value, mask, bias)) * sees_any


def kinds_of_attention() -> dict[str, Trial]:
    places: Any = np.tile(np.arange(_KEYS), (len(_LENGTHS), 1))
    present = places < np.array(_LENGTHS)[:, None]
    padded, segments = Mask(present, pads_at_end=True), present * (1 + places // 150)
    ancestry = Mask(allowed=present[:, None] & (places[:, None] % _BEAMS == np.c_[:_BEAMS]))
    near = Mask(present, window=100, query_positions=places, key_positions=places)
    prefill = Mask(allowed=present[:, None] & np.tri(139, _KEYS, dtype=bool))
    return {
        "padded": Trial(_KEYS, padded, groups=_HEADS),
        "grouped queries, causal": Trial(_KEYS, Mask(present, causal=True, pads_at_end=True)),
        "packed, causal": Trial(_KEYS, Mask(segments, segments, causal=True)),
        "sliding window": Trial(_KEYS, near),
        "prefill": Trial(139, prefill),
        "position bias": Trial(_KEYS, padded, has_bias=True),
        "soft cap": Trial(_KEYS, padded, soft_cap=3.0),
        "step, cross-attention": Trial(1, padded, groups=_HEADS),
        "step, beams": Trial(_BEAMS, ancestry),
        "step, position bias": Trial(_BEAMS, ancestry, has_bias=True),
    }


# Between them, these take every way in which a kernel is called: by (is a step, has a bias).
_TRIED = {
    (False, False): ("grouped queries, causal", "packed, causal", "sliding window"),
    (False, True): ("position bias",),
    (True, False): ("step, cross-attention", "step, beams"),
    (True, True): ("step, position bias",),
}


@functools.cache
def kernel_works(
    backend: HasKernel, is_step: bool, head_width: int, has_bias: bool = False
) -> bool:
    """Whether the kernel for steps, or that for sequences, runs here and agrees with plain JAX.

    On a machine without the device, where a program is only being lowered, it need only trace.
    """
    if os.environ.get("JAXBART_KERNELS") == "0":
        return False
    try:
        with jax.core.eval_context():  # This is called while a program is being lowered.
            tried = map(kinds_of_attention().__getitem__, _TRIED[is_step, has_bias])
            if all(agrees(backend, trial, head_width, not is_step) for trial in tried):
                return True
        reason = "its results are wrong"
    except Exception as error:  # Each compiler and library has its own.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    kind = ("decoding steps" if is_step else "whole sequences") + " with a bias" * has_bias
    warnings.warn(
        f"The attention kernel for {kind} does not work on this device ({reason}), so a slower "
        "form is used. JAXBART_KERNELS=0 chooses that without trying.",
        stacklevel=1,
    )
    return False


def agrees(backend: HasKernel, trial: Trial, width: int, with_gradients: bool) -> bool:
    scoring = Scoring(width**-0.5, trial.soft_cap)

    def fused(query: Array, key: Array, value: Array, mask: Mask, bias: Any) -> Array:
        query, key, value = map(jnp.bfloat16, (query, key, value))
        return backend.fused_attention(query, key, value, mask, bias, None, scoring)

    def plain(query: Array, key: Array, value: Array, mask: Mask, bias: Any) -> Array:
        return PLAIN.attention(query, key, value, mask, scoring, bias)

    ours, expected = (program(trial, x, with_gradients) for x in (fused, plain))
    inputs = trial.inputs(width)
    if not _has_device(backend.platform):
        return bool(ours.trace(*inputs))
    return largest_error(ours(*inputs), expected(*inputs)) <= _TOLERANCE


def program(trial: Trial, attention: Callable[..., Array], with_gradients: bool) -> Any:
    """A jitted function of the trial's inputs, which gives the output and perhaps the gradients."""
    attend = functools.partial(trial.run, attention)

    def output_and_gradients(*inputs: Array) -> list[Array]:
        output, backward = jax.vjp(attend, *inputs)
        return [output, *backward(output)]

    return jax.jit(output_and_gradients if with_gradients else attend)


def largest_error(found: Any, expected: Any) -> float:
    """In any pair of arrays, as a share of the largest expected value. NaN stays NaN."""
    pairs = zip(*(map(np.asarray, jax.tree.leaves(x)) for x in (found, expected)), strict=True)
    return float(np.max([abs(ours - plain).max() / abs(plain).max() for ours, plain in pairs]))


def _has_device(platform: str) -> bool:
    with suppress(RuntimeError):
        return bool(jax.local_devices(backend=platform))
    return False
