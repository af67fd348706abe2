"""A child that a user put in the place of one of our layers, and how it is called.

Our own layers get the `Context`. Any other gets plain arrays, by the keywords that it takes.
"""

import inspect
import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxbart.errors import JaxbartError
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import RelativeBias, dense_bias
from jaxbart.layers.base import Child, Layer, pytree
from jaxbart.layers.context import Context

_REPLAYED = "inputs"  # The cache entry of a child that keeps none of its own.
_MASKS_AND_BIAS = {"mask", "memory_mask", "bias"}


@pytree
class Replaced(Layer):
    """The node in which a model holds a user's child.

    Attributes:
        has_our_call: it is a subclass of one of our layers, and overrides only a hook.
    """

    child: Any

    def __init__(self, child: Child, has_our_call: bool = False) -> None:
        is_function = jax.tree_util.all_leaves([child])
        super().__init__(child=jax.tree_util.Partial(child) if is_function else child)
        self.name, self.has_our_call = type(child).__name__, has_our_call

    def __call__(self, x: Array, *source: Any, context: Context | None = None) -> Array:
        """A norm, an embedding or a linear layer is called with no `context`."""
        if context is None:
            return self.child(x, *source)
        if self.has_our_call:
            return self.child(x, *source, context=context)
        if context.cache is None:
            return self._with_keywords(x, source, context)
        cache = context.cache.for_child()
        context = replace(context, cache=cache)
        if cache.holds(_REPLAYED):
            return _replay(self, x, source, context)
        # The first forward pass has no past, so this is right even if the child ignores its cache.
        output = self._with_keywords(x, source, context)
        if not cache.holds():
            warnings.warn(
                f"{self.name} stores nothing in its cache, so each decoding step runs it over the "
                "whole past, which is slow. Take **context in its __call__ and pass that on, or "
                "use cache.extend or recurrence (see docs/blocks.md).",
                stacklevel=1,
            )
            cache.write(_REPLAYED, x)
        return output

    def _with_keywords(self, x: Array, source: tuple[Any, ...], context: Context) -> Array:
        parameters = inspect.signature(self.child).parameters
        given = {name: value for name, value in _keywords(x, context).items() if value is not None}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            # Without these the child's output would be wrong, not merely slow or free of dropout.
            essential = _MASKS_AND_BIAS | _needed_by_inner_layers(self.child)
            for name in sorted(essential & given.keys() - parameters.keys()):
                raise JaxbartError(
                    f"{self.name} takes no {name}, which this model needs; add that argument to "
                    "its __call__, or take **context, and pass it on."
                )
            given = {name: given[name] for name in given.keys() & parameters}
        elif "context" not in parameters:
            # The child may drop a keyword or reorder tokens, so the context must restore neither.
            names = given.keys() & _MASKS_AND_BIAS
            given["context"] = replace(
                context.without_attention(),
                dropout_key=None,
                token_mask=None,
                descriptions={name: (given[name], getattr(context, name)) for name in names},
            )
        return self.child(x, *source, **given)


def holds_replaced(layer: Layer) -> bool:
    nodes = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, Replaced))
    return any(isinstance(node, Replaced) for node in nodes)


def _needed_by_inner_layers(child: Child) -> set[str]:
    def reads_positions(node: Any) -> bool:
        return isinstance(node, Layer) and node.reads_positions

    nodes = jax.tree.leaves(child, is_leaf=reads_positions)
    return {"positions", "types"} if any(map(reads_positions, nodes)) else set()


def _keywords(x: Array, context: Context) -> dict[str, Any]:
    """The keyword arguments for a user's layer, as docs/blocks.md describes them."""
    *batch, queries, _ = (1, *x.shape) if x.ndim == 1 else x.shape

    def for_each_input(array: Array | None) -> Array | None:
        return None if array is None else jnp.broadcast_to(array, (*batch, array.shape[-1]))

    def dense(mask: Mask) -> Array | None:
        parts = [x for x in (mask.key_segments, mask.allowed, mask.key_positions) if x is not None]
        if not (parts or mask.causal):
            return None
        keys = parts[0].shape[-1] if parts else queries
        return jnp.broadcast_to(mask.dense(queries, keys), (*batch, queries, keys))

    real = jnp.ones(x.shape[:-1], bool) if context.token_mask is None else context.token_mask
    return {
        "mask": dense(context.mask),
        "memory_mask": dense(context.memory_mask),
        "bias": None if context.bias is None else dense_bias(context.bias, queries),
        "positions": for_each_input(context.positions),
        "key_positions": for_each_input(context.key_positions),
        "token_mask": real,
        "types": context.types,
        "cache": context.cache,
        "dropout_key": context.dropout_key,
    }


def _replay(child: Replaced, x: Array, source: tuple[Any, ...], context: Context) -> Array:
    """Decode with a child that keeps no cache: store its inputs, and run it on each row's past.

    That is right for any causal layer, but its cost grows with the square of the length.
    """
    assert context.cache
    inputs, bias = context.cache.write(_REPLAYED, x), context.bias
    order = jnp.arange(inputs.shape[-2])
    in_order: dict[str, Any] = {"query_positions": order, "key_positions": order}
    if not isinstance(bias, RelativeBias | None):
        raise JaxbartError(f"{child.name} is given a bias, and so must use its cache.")
    window = context.mask.window
    whole = replace(
        context,
        mask=Mask(causal=True, window=window, **in_order) if window else Mask(causal=True),
        bias=bias and replace(bias, **in_order),
        positions=order,
        key_positions=order,
        cache=None,
    )

    def one_row(ancestors: Array) -> Array:
        lengths = ancestors.sum(-1)
        past = jnp.take_along_axis(inputs, jnp.argsort(~ancestors, stable=True)[..., None], axis=1)
        own = replace(whole, token_mask=order < lengths[:, None])
        outputs = child(past, *source, context=own)
        return jax.vmap(lambda row, length: row[length - 1])(outputs, lengths)

    ancestry = replace(context.mask, query_positions=None).dense(x.shape[-2], len(order))
    return lax.map(one_row, ancestry.swapaxes(0, 1)).swapaxes(0, 1)
