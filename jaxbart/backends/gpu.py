"""Attention on NVIDIA GPUs, by cuDNN, which never writes its scores to memory."""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxbart.backends.accelerator import FEW_QUERIES, AcceleratorBackend
from jaxbart.functional.masks import Mask
from jaxbart.sharding import on_each_device

# cuDNN reads packing as one [query, key] array for all heads and layers, which must stay small.
_LARGEST_DENSE_MASK = 4096**2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GpuBackend(AcceleratorBackend):
    """Attributes:
    implementation: with "xla", JAX's reference gets the same arguments. That runs anywhere.
    """

    implementation: Literal["cudnn", "xla"] = field(default="cudnn", metadata={"static": True})

    def takes_sequences(self, queries: int, keys: int, mask: Mask) -> bool:
        mask_is_small = self._is_only_padding(mask) or queries * keys <= _LARGEST_DENSE_MASK
        return queries > FEW_QUERIES and queries % 8 == keys % 8 == 0 and mask_is_small

    def attend_in_step(self, *query_key_value: Array, mask: Mask) -> Array:
        def attend(
            query: Array, key: Array, value: Array, lengths: Array, visible: Array | None
        ) -> Array:
            # cuDNN wants heads after keys. Each head becomes an input, so no cache is transposed.
            heads = query.shape[1]
            inputs = [x.reshape(-1, x.shape[2], 1, x.shape[3]) for x in (query, key, value)]
            lengths, visible = jax.tree.map(lambda x: x.repeat(heads, 0), (lengths, visible))
            return self._call(inputs, lengths, visible, mask.causal).reshape(query.shape)

        return on_each_device(attend, query_key_value, self._describe(mask, *query_key_value[:2]))

    def attend_in_sequence(self, *query_key_value: Array, mask: Mask) -> Array:
        def attend(
            query: Array, key: Array, value: Array, lengths: Array, visible: Array | None
        ) -> Array:
            inputs = [x.swapaxes(1, 2) for x in (query, key, value)]
            return self._call(inputs, lengths, visible, mask.causal).swapaxes(1, 2)

        return on_each_device(attend, query_key_value, self._describe(mask, *query_key_value[:2]))

    def _is_only_padding(self, mask: Mask) -> bool:
        return mask.allowed is None and (self.pads_at_end or mask.key_segments is None)

    def _describe(
        self, mask: Mask, query: Array, key: Array
    ) -> tuple[Int[Array, " batch"], Bool[Array, "batch query key"] | None]:
        """How many keys to read, and which each query sees unless that number says it all."""
        batch, _, queries, _ = query.shape
        keys = key.shape[-2]
        if self._is_only_padding(mask):
            present = Mask(key_segments=mask.key_segments).dense(1, keys)
            return self.keys_in_use(jnp.broadcast_to(present, (batch, 1, keys))), None
        visible = jnp.broadcast_to(mask.dense(queries, keys), (batch, queries, keys))
        # A softmax over nothing could put NaN into the gradient.
        return self.keys_in_use(visible), visible | ~visible.any(-1, keepdims=True)

    def _call(
        self, inputs: list[Array], lengths: Array, visible: Array | None, causal: bool
    ) -> Array:
        attend = partial(jax.nn.dot_product_attention, implementation=self.implementation)
        mask = None if visible is None else visible[:, None]
        return attend(*inputs, mask=mask, is_causal=causal, key_value_seq_lengths=lengths)
