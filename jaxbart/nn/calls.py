"""How a module calls a child that a user may have replaced.

Our own modules get everything. Any other gets plain arrays, and only the keywords that it takes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxbart.config import Activation
from jaxbart.errors import JaxbartError
from jaxbart.functional.activations import activate
from jaxbart.functional.backend import Backend, Projection
from jaxbart.functional.cache import Cache
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import dense_bias

Child = Callable[..., Any]

# Without these, a child's answer would be wrong, not merely slower or without dropout.
_ESSENTIAL = ("mask", "memory_mask", "bias")


def has_our_call(child: Child) -> bool:
    """True for our modules, and for subclasses that leave `__call__` alone."""
    function = child if inspect.isroutine(child) else type(child).__call__
    return str(getattr(function, "__module__", "")).startswith("jaxbart.nn.")


def as_projection(child: Child, backend: Backend) -> Projection:
    def project(x: Array, activation: Activation | None = None) -> Array:
        if has_our_call(child):
            return call(child, x, activation=activation, backend=backend)
        return activate(child(x), activation)

    return project


def as_norm(child: Child, backend: Backend) -> Callable[[Array], Array]:
    return lambda x: call(child, x, backend=backend) if has_our_call(child) else child(x)


def call(child: Child, x: Array, *source: Any, **context: Any) -> Any:
    """`child(x, *source, **context)`, as far as the child's signature goes."""
    if has_our_call(child):
        return child(x, *source, **{k: v for k, v in context.items() if _takes(child, k)})
    cache: Cache | None = context.get("cache")
    if cache is None:
        return _call_plainly(child, x, source, context)
    stored = len(cache.written)
    if _takes(child, "cache"):
        try:
            output = _call_plainly(child, x, source, context)
            if len(cache.written) > stored:
                return output
        except (TypeError, ValueError):
            # A child that passes over the cache trips on a mask that ranges over its slots.
            # Any other fault shows again below.
            if len(cache.written) > stored:
                raise
    return _replay(child, x, source, context)


def _call_plainly(child: Child, x: Array, source: tuple[Any, ...], context: dict[str, Any]) -> Any:
    plain = {name: _as_plain(name, value, x) for name, value in context.items()}
    given = {name: value for name, value in plain.items() if value is not None}
    for name in _ESSENTIAL:
        if name in given and not _takes(child, name):
            raise JaxbartError(
                f"{type(child).__name__} takes no {name}, which this model needs; add that "
                "argument to its __call__, or take **context and pass it on."
            )
    return child(x, *source, **{name: x for name, x in given.items() if _takes(child, name)})


def _as_plain(name: str, value: Any, x: Array) -> Any:
    *batch, queries, _ = (1, *x.shape) if x.ndim == 1 else x.shape
    if isinstance(value, Mask):
        parts = [part for part in (value.key_segments, value.allowed) if part is not None]
        if not (parts or value.causal):
            return None
        keys = parts[0].shape[-1] if parts else queries
        return jnp.broadcast_to(value.dense(queries, keys), (*batch, queries, keys))
    if isinstance(value, Backend):
        return value.only(None)  # The child may move rows about.
    if name == "positions" and value is not None:
        return jnp.broadcast_to(value, (*batch, queries))
    return dense_bias(value, queries) if name == "bias" and value is not None else value


def _replay(child: Child, x: Array, source: tuple[Any, ...], context: dict[str, Any]) -> Array:
    """Decode with a child that keeps no cache: store its inputs, and run it on each row's past.

    That is right for any causal layer, but its cost grows with the square of the length.
    """
    if context.get("bias") is not None:
        raise JaxbartError(
            f"{type(child).__name__} does not use its cache, which a model with relative positions "
            "needs; take **context in its __call__, and pass it on."
        )
    inputs = context["cache"].extend(x)
    slots = inputs.shape[-2]
    whole = context | {"cache": None, "mask": Mask(causal=True), "positions": jnp.arange(slots)}

    def one_row(ancestors: Array) -> Array:
        in_order = jnp.argsort(~ancestors, stable=True)
        past = jnp.take_along_axis(inputs, in_order[..., None], axis=1)
        outputs = _call_plainly(child, past, source, whole)
        return jax.vmap(lambda row, length: row[length - 1])(outputs, ancestors.sum(-1))

    ancestry = _as_plain("mask", context["mask"], x)
    return lax.map(one_row, ancestry.swapaxes(0, 1)).swapaxes(0, 1)


def _takes(child: Child, keyword: str) -> bool:
    parameters = inspect.signature(child).parameters
    return keyword in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())
