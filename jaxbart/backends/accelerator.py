"""What the back ends for GPUs and TPUs share."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxbart.backends.blockwise import BlockwiseBackend
from jaxbart.config import Activation
from jaxbart.functional.activations import activate
from jaxbart.functional.linear import LinearParams
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import Bias

FEW_QUERIES = 32  # Up to this many, attention is a decoding step's.
_TOP_K_BLOCK = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class AcceleratorBackend(BlockwiseBackend):
    """Plain JAX, arranged to move few bytes. A subclass adds its device's attention kernels.

    Those take bfloat16, with no bias or dropout. A query that sees no key gets finite nonsense.

    Attributes:
        fuses_steps: use the kernel for few queries, which stops at the last key in use. It has
            no gradient.
        fuses_sequences: use the kernel for many queries.
        pads_at_end: a promise that segments only ever mark padding at the end of a row.
        live: the rows whose results are read; with None, all.
    """

    fuses_steps: bool = field(default=False, metadata={"static": True})
    fuses_sequences: bool = field(default=False, metadata={"static": True})
    pads_at_end: bool = field(default=False, metadata={"static": True})
    live: Bool[Array, "*rows"] | None = None

    @property
    def skips_padding(self) -> bool:
        return self.fuses_steps

    def only(self, live: Bool[Array, "*rows"] | None) -> Self:
        return replace(self, live=live)

    def linear(self, params: LinearParams, x: Array, activation: Activation | None = None) -> Array:
        weight = params["weight"]
        if self.compute_dtype != "bfloat16" or self.gives_logits or isinstance(weight, tuple):
            return super().linear(params, x, activation)
        # The sum is in float32 as ever, but goes to memory in bfloat16.
        product = jnp.einsum("...i,oi->...o", self.cast(x), self.cast(weight))
        if "bias" in params:
            product += self.cast(params["bias"])
        if activation is None:
            return product
        # For the gradient this keeps only the product, not the activation's steps in float32.
        return jax.checkpoint(lambda y: self.cast(activate(jnp.float32(y), activation)))(product)

    def attention(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Mask,
        *,
        bias: Bias | None = None,
        dropout_rate: float = 0.0,
        dropout_key: Array | None = None,
    ) -> Array:
        is_plain = bias is None and dropout_key is None
        fits = query.ndim == 4 and key.shape == value.shape and query.shape[:2] == key.shape[:2]
        if is_plain and fits and query.shape[-1] % 8 == 0:
            narrow = [self.cast(x) for x in (query, key, value)]
            queries, keys = query.shape[-2], key.shape[-2]
            if self.fuses_steps and queries <= FEW_QUERIES:
                return self.attend_in_step(*narrow, mask=mask)
            if self.fuses_sequences and self.takes_sequences(queries, keys, mask):
                return self.attend_in_sequence(*narrow, mask=mask)
        return super().attention(
            query, key, value, mask, bias=bias, dropout_rate=dropout_rate, dropout_key=dropout_key
        )

    def takes_sequences(self, queries: int, keys: int, mask: Mask) -> bool:
        raise NotImplementedError

    def attend_in_step(self, *query_key_value: Array, mask: Mask) -> Array:
        raise NotImplementedError

    def attend_in_sequence(self, *query_key_value: Array, mask: Mask) -> Array:
        raise NotImplementedError

    def keys_in_use(self, visible: Bool[Array, "batch query key"]) -> Int[Array, " batch"]:
        """Up to the last key that a query sees. An input with no live row counts as having one."""
        counts = jnp.where(visible, jnp.arange(visible.shape[-1], dtype=jnp.int32) + 1, 1)
        used = counts.max((1, 2))
        applies = self.live is not None and self.live.shape[:-1] == used.shape
        return jnp.where(jnp.asarray(self.live).any(-1), used, 1) if applies else used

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
