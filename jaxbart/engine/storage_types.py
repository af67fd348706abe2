"""Changing the type in which a model's weights are stored."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.backends.narrowing import Narrower
from jaxbart.config import Precision
from jaxbart.functional.int8 import quantize_rotated
from jaxbart.functional.linear import widen
from jaxbart.layers.basic import Embedding, Linear
from jaxbart.layers.replaced import Replaced
from jaxbart.layers.transformer import TaskHead, Transformer


def is_compact(model: Transformer) -> bool:
    return any(getattr(leaf, "dtype", None) == jnp.float16 for leaf in jax.tree.leaves(model))


def widened(model: Transformer) -> Transformer:
    """With no weight stored as float16."""
    return jax.tree.map(widen, model)


def compacted(model: Transformer) -> Transformer:
    """With float16 for each float32 weight that it holds exactly, and that only our code reads."""
    narrower = Narrower()

    def if_exact(weight: Any) -> Any:
        if isinstance(weight, tuple) or weight.dtype != jnp.float32:
            return weight
        rows, narrow = np.asarray(weight), np.empty(weight.shape, np.float16)
        fits = narrower.to_float16(rows[:1], narrow[:1]) and narrower.to_float16(rows, narrow)
        return jnp.asarray(narrow) if fits else weight

    return with_weights(model, if_exact, left=TaskHead | Replaced)


def in_precision(model: Transformer, precision: Precision) -> Transformer:
    """A copy of a float32 model, in which our linear layers and embeddings have that precision."""
    convert = jax.jit(quantize_rotated) if precision == "int8" else jnp.bfloat16
    copy = with_weights(model, convert, left=TaskHead)
    copy.precision = precision
    return copy


def with_weights(model: Transformer, convert: Callable[[Array], Any], left: Any) -> Transformer:
    """A copy, with `convert` applied to the weight of each linear layer and embedding of ours.

    Nodes of the types `left` stay as they are. A task's head is small, and worth keeping exact.
    """

    def converted(node: Any) -> Any:
        def leaf(path: Any, array: Array) -> Any:
            return convert(array) if path[0] == jax.tree_util.GetAttrKey("weight") else array

        if not isinstance(node, Linear | Embedding) or type(node).__module__[:8] != "jaxbart.":
            return jax.tree.map(lambda x: x, node)
        return jax.tree.map_with_path(leaf, node, is_leaf=lambda x: hasattr(x, "_fields"))

    return jax.tree.map(
        converted, model, is_leaf=lambda x: isinstance(x, left | Linear | Embedding)
    )
