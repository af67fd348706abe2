"""What the back ends for GPUs and TPUs share."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxbart.backends import trials
from jaxbart.backends.plain import Active, Backend, Multiplying, Scoring, as_floats
from jaxbart.functional.activations import activate
from jaxbart.functional.linear import LinearParams
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import Bias, RelativeBias, dense_bias

FEW_QUERIES = 32  # Up to this many, attention is a decoding step's.
_TOP_K_BLOCK = 128
# The most elements, for one input, in a mask or a bias that a kernel is given as an array.
_LARGEST_PATTERN = 4096**2

DenseBias = Float[Array, "batch heads query key"] | None


@dataclass(frozen=True, kw_only=True)
class AcceleratorBackend(Backend):
    """Plain JAX, arranged to move few bytes. A subclass adds its device's attention kernels.

    The kernels take bfloat16. A query that sees no key gets a finite result with no meaning.

    Attributes:
        platform: JAX's name for the device.
        fuses_steps: use the kernel for few queries, which stops at the last key in use. It has
            no gradient.
    """

    platform: str
    fuses_steps: bool = True
    length_multiple: ClassVar[int] = 1  # The kernel for sequences takes only such lengths.

    @property
    def differentiable(self) -> Self:
        return replace(self, fuses_steps=False)

    def linear(self, params: LinearParams, x: Array, active: Active, how: Multiplying) -> Array:
        weight = params["weight"]
        if not how.dtype == how.result_dtype == "bfloat16" or isinstance(weight, tuple):
            return super().linear(params, x, active, how)
        # The sum is in float32 as ever, but goes to memory in bfloat16.
        y = jnp.einsum("...i,oi->...o", jnp.bfloat16(x), jnp.bfloat16(weight))
        if "bias" in params:
            y += jnp.bfloat16(params["bias"])
        return jnp.bfloat16(activate(jnp.float32(y), how.activation)) if how.activation else y

    def attention(
        self,
        query: Array,
        key: Any,
        value: Any,
        mask: Mask,
        scoring: Scoring,
        bias: Bias | None = None,
        active: Active = None,
    ) -> Array:
        key, value = as_floats(key), as_floats(value)
        is_reduced = scoring.dtype == "bfloat16" or scoring.precision != "float32"
        is_step = query.shape[-2] <= FEW_QUERIES
        has_one_key = key.shape[-2] == 1  # cuDNN has no kernel for that length.
        if has_one_key or not (is_reduced and (self.fuses_steps or not is_step)):
            return super().attention(query, key, value, mask, scoring, bias)
        width, has_bias = query.shape[-1], bias is not None
        if width % 8 or key.shape != value.shape:
            lacking: str | None = "heads of this width"
        else:
            lacking = self.lacks(scoring, is_step, has_bias)
        if lacking:
            warnings.warn(
                f"The fused attention for {self.platform} does not support {lacking}, so those "
                "layers use the slower blockwise form.",
                stacklevel=1,
            )
        if lacking or not trials.kernel_works(self, is_step, width, has_bias):
            return super().attention(query, key, value, mask, scoring, bias)

        def flat(x: Any) -> Any:
            """With one batch axis."""
            if isinstance(x, RelativeBias):
                return replace(jax.tree.map(flat, replace(x, table=None)), table=x.table)  # type: ignore[arg-type]
            return x.reshape(-1, *x.shape[query.ndim - 3 :])

        inputs = (*map(jnp.bfloat16, (query, key, value)), mask, bias, active)
        inputs = jax.tree.map(flat, inputs, is_leaf=lambda x: isinstance(x, RelativeBias))
        attended = self.fused_attention(*inputs, scoring).reshape(query.shape)  # type: ignore[call-arg]
        return attended.astype(scoring.dtype or jnp.float32)

    def fused_attention(
        self,
        query: Float[Array, "batch heads query width"],
        key: Float[Array, "batch groups key width"],
        value: Float[Array, "batch groups key width"],
        mask: Mask,
        bias: Bias | None,
        active: Active,
        scoring: Scoring,
    ) -> Float[Array, "batch heads query width"]:
        """Attention by the device's kernels, for any length and any mask.

        A bias, or a mask that the kernel cannot work out, becomes an array. For a long sequence
        the kernel then runs on one block of queries at a time, so that the array stays small.
        """
        (batch, heads, queries, _), keys = query.shape, key.shape[-2]

        def bias_for(size: int, start: Array | int) -> DenseBias:
            if bias is None:
                return None
            dense = dense_bias(bias, size, start).astype(query.dtype)
            return jnp.broadcast_to(dense, (batch, heads, size, keys))

        if queries <= FEW_QUERIES:
            return self.attend_in_step(
                query, key, value, mask, bias_for(queries, 0), active, scoring
            )
        if bias is None and self.describes(mask):
            return self._attend_padded(query, key, value, mask, None, active, scoring)

        blocks = math.ceil(queries * keys * (1 if bias is None else heads) / _LARGEST_PATTERN)
        size = math.ceil(queries / blocks)
        blocks = math.ceil(queries / size)

        def attend(start: Array | int) -> Array:
            visible = jnp.broadcast_to(mask.dense(size, keys, start), (batch, size, keys))
            pattern = Mask(allowed=visible, causal=mask.causal and blocks == 1)
            own = lax.dynamic_slice_in_dim(query, start, size, axis=-2)
            inputs = (own, key.astype(own.dtype), value.astype(own.dtype))
            return self._attend_padded(*inputs, pattern, bias_for(size, start), active, scoring)

        if blocks == 1:
            return attend(0)
        # The blocks' gradients for these are summed in their type, where bfloat16 would drift.
        key, value = jnp.float32(key), jnp.float32(value)
        # Where blocks do not divide the queries, the last overlaps the one before it.
        starts = jnp.minimum(jnp.arange(blocks) * size, queries - size)
        *first, last = lax.map(jax.checkpoint(attend, prevent_cse=False), starts)
        return jnp.concatenate([*first, last[..., blocks * size - queries :, :]], axis=-2)

    def _attend_padded(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Mask,
        bias: DenseBias,
        active: Active,
        scoring: Scoring,
    ) -> Array:
        """Pad the queries and keys to lengths that the kernel takes, and mask the added keys."""
        (batch, _, queries, _), keys = query.shape, key.shape[-2]
        rows, columns = -queries % self.length_multiple, -keys % self.length_multiple

        def pad(x: Any, *ends: int) -> Any:
            """At the end of its last axes, with zero or false."""
            return (
                x if x is None else jnp.pad(x, [(0, n) for n in (*[0] * x.ndim, *ends)[-x.ndim :]])
            )

        if columns and mask.key_segments is None and mask.allowed is None:
            mask = Mask(jnp.ones((batch, keys), bool), causal=mask.causal, pads_at_end=True)
        mask = replace(
            mask,
            key_segments=pad(mask.key_segments, columns),
            query_segments=pad(mask.query_segments, rows),
            allowed=pad(mask.allowed, rows, columns),
        )
        inputs = (pad(query, rows, 0), pad(key, columns, 0), pad(value, columns, 0))
        attended = self.attend_in_sequence(*inputs, mask, pad(bias, rows, columns), active, scoring)
        return attended[:, :, :queries]

    def lacks(self, scoring: Scoring, is_step: bool, has_bias: bool) -> str | None:
        """A part of the architecture that the kernel cannot compute."""
        raise NotImplementedError

    def describes(self, mask: Mask) -> bool:
        """Whether the kernel for sequences can apply this mask without a `[query, key]` array."""
        raise NotImplementedError

    def attend_in_step(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Mask,
        bias: DenseBias,
        active: Active,
        scoring: Scoring,
    ) -> Array:
        raise NotImplementedError

    def attend_in_sequence(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Mask,
        bias: DenseBias,
        active: Active,
        scoring: Scoring,
    ) -> Array:
        """The mask is one that the back end `describes`, or is all in its `allowed`."""
        raise NotImplementedError

    def log_sum_exp(self, logits: Array) -> Array:
        """In one pass, with a running peak (Milakov and Gimelshein 2018)."""

        def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
            peak = jnp.maximum(left[0], right[0])
            return peak, left[1] * jnp.exp(left[0] - peak) + right[1] * jnp.exp(right[0] - peak)

        lowest = jnp.finfo(logits.dtype).min  # Not -inf, which minus itself is NaN.
        terms = (jnp.maximum(logits, lowest), jnp.ones_like(logits))
        peak, total = lax.reduce(terms, (lowest, logits.dtype.type(0)), merge, [logits.ndim - 1])
        return peak + jnp.log(total)

    def top_k(self, scores: Array, k: int) -> tuple[Array, Array]:
        """The best `k` lie in the `k` blocks with the best maxima, so only those are sorted."""
        *rows, vocab = scores.shape
        if k == 1 or 2 * k * _TOP_K_BLOCK > vocab:
            return super().top_k(scores, k)
        padding = [(0, 0)] * len(rows) + [(0, -vocab % _TOP_K_BLOCK)]
        maxima = jnp.pad(scores, padding, constant_values=-jnp.inf)
        maxima = maxima.reshape(*rows, -1, _TOP_K_BLOCK).max(-1)
        blocks = jnp.sort(lax.top_k(maxima, k)[1])  # In order, so that ties go to the lower id.
        ids = (blocks[..., None] * _TOP_K_BLOCK + jnp.arange(_TOP_K_BLOCK)).reshape(*rows, -1)
        shortlist = jnp.take_along_axis(scores, ids, -1, mode="fill", fill_value=-jnp.inf)
        best, places = lax.top_k(shortlist, k)
        return best, jnp.take_along_axis(ids, places, -1)


def keys_in_use(visible: Bool[Array, "batch query key"], active: Active) -> Int[Array, " batch"]:
    """Up to the last key that a query sees. An input with no active row counts as having one."""
    counts = jnp.where(visible, jnp.arange(visible.shape[-1], dtype=jnp.int32) + 1, 1)
    used = counts.max((1, 2))
    return used if active is None else jnp.where(active.any(-1), used, 1)


def with_a_key_each(visible: Bool[Array, "batch query key"]) -> Bool[Array, "batch query key"]:
    """Show the first key to a query that sees none, since a softmax over nothing gives NaN."""
    return visible | (~visible.any(-1, keepdims=True) & (jnp.arange(visible.shape[-1]) == 0))
