"""Telling what a user has changed in a model's module."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxbart.config import Config
from jaxbart.errors import JaxbartError
from jaxbart.nn.calls import has_our_call
from jaxbart.nn.models import Transformer, shape_for


def check_model(module: object) -> None:
    """Tasks and training call a model's children, so they would pass over these."""
    if not isinstance(module, Transformer):
        raise JaxbartError(
            f"The module must be a jaxbart.nn.EncoderDecoder, EncoderOnly or DecoderOnly, not "
            f"{type(module).__name__}; build one, and replace its children."
        )
    for name in ("__call__", "encode"):
        if hasattr(module, name) and not has_our_call(getattr(module, name)):
            raise JaxbartError(
                f"{type(module).__name__} overrides {name}, which decoding and training do not "
                "call; replace its embedding, encoder, decoder or head instead."
            )


def has_stock_layers(module: Transformer) -> bool:
    """Whether at most its weights were changed, so that `module.params` is all there is to it."""
    return _outline(module) == _stock_outline(module.config)


def frozen_copy(module: Transformer, convert: Callable[[Array], Array]) -> Transformer:
    """A copy for inference, with `convert` applied to the arrays that only our code reads."""
    copy = jax.tree.map(jnp.asarray, module)
    copy.eval()

    def is_foreign(node: Any) -> bool:
        is_ours = type(node) is nnx.List or type(node).__module__.startswith("jaxbart.nn.")
        return isinstance(node, nnx.Module) and not is_ours and node is not copy

    return jax.tree.map(lambda x: x if is_foreign(x) else convert(x), copy, is_leaf=is_foreign)


@functools.cache
def _stock_outline(config: Config) -> Any:
    return _outline(nnx.eval_shape(lambda: shape_for(config)(config, rngs=nnx.Rngs(0))))


def _outline(node: Any) -> Any:
    """Classes, settings and shapes, without the weights."""
    if isinstance(node, nnx.Variable):
        return type(node), jnp.shape(jax.tree.leaves(node)[0])
    if not isinstance(node, nnx.Module):
        return node
    parts = {name: part for name, part in vars(node).items() if not name.startswith("_pytree")}
    return type(node), {name: _outline(part) for name, part in parts.items()}
