"""Trace equal blocks once, by calling them all through one `jit`.

Only blocks that are ours throughout go this way. A user's layer may sow, count or close over a
traced value, and so has to be called each time.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jaxtyping import Array

from jaxbart.layers.base import Layer
from jaxbart.layers.context import Cache, Context


def can_share_trace(block: Any, context: Context) -> bool:
    return context.observer is None and _is_ours(block)


def _is_ours(layer: Any) -> bool:
    if not (isinstance(layer, Layer) and type(layer).__module__.startswith("jaxbart.")):
        return False
    # Flax's variables, which hold our arrays, are callable too.
    children = (x for x in vars(layer).values() if callable(x) and not hasattr(x, "get_value"))
    return all(map(_is_ours, children))


def call_with_shared_trace(block: Any, inputs: tuple[Any, ...], context: Context) -> Array:
    """`block(*inputs, context=context)`, which writes to the context's cache as that does."""
    cache, context = context.cache, replace(context, cache=None, descriptions={})
    if cache is None:
        return _call(block, inputs, context, None, None)[0]
    # Each block sees its own entries alone, under the same names as every other.
    own = (name for name in cache.entries if name.startswith(cache.prefix))
    entries = {name.removeprefix(cache.prefix): cache.entries[name] for name in own}
    arrays = (entries, cache.offset, cache.positions, cache.key_positions)
    output, entries = _call(block, inputs, context, arrays, cache.dtype)
    cache.entries.update({cache.prefix + name: entry for name, entry in entries.items()})
    return output


@partial(jax.jit, static_argnames="cache_dtype")
def _call(
    block: Any, inputs: tuple[Any, ...], context: Context, cache_arrays: Any, cache_dtype: Any
) -> tuple[Array, Any]:
    cache = cache_arrays and Cache(*cache_arrays, dtype=cache_dtype)  # type: ignore[misc]

    def run(block: Any, *inputs: Any) -> Array:
        return block(*inputs, context=replace(context, cache=cache))

    output = (jax.checkpoint(run) if context.remat else run)(block, *inputs)
    return output, cache and cache.entries
