"""Trace equal blocks once, by calling them all through one `jit`.

Only blocks that are ours throughout go this way. A user's layer may sow, count or close over a
traced value, and so has to be called each time.
"""

from dataclasses import replace
from typing import Any

import jax
from jaxtyping import Array

from jaxbart.layers.context import Context


def call_with_shared_trace(block: Any, inputs: tuple[Any, ...], context: Context) -> Array:
    """`block(*inputs, context=context)`, which writes to the context's cache as that does."""
    cache, context = context.cache, replace(context, descriptions={})
    if cache is None:
        return _call(block, inputs, context)[0]
    # Each block sees its own entries alone, under the same names as every other.
    names = (name for name in cache.entries if name.startswith(cache.prefix))
    entries = {name.removeprefix(cache.prefix): cache.entries[name] for name in names}
    own = replace(cache, entries=entries, states={}, prefix="")
    output, entries = _call(block, inputs, replace(context, cache=own))
    cache.entries.update({cache.prefix + name: entry for name, entry in entries.items()})
    return output


@jax.jit
def _call(block: Any, inputs: tuple[Any, ...], context: Context) -> tuple[Array, Any]:
    def run(block: Any, inputs: tuple[Any, ...], context: Context) -> tuple[Array, Any]:
        return block(*inputs, context=context), context.cache and context.cache.entries

    return (jax.checkpoint(run) if context.remat else run)(block, inputs, context)
