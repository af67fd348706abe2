"""Low-rank adapters (Hu et al. 2021): W stays as it is, and W + scale · up · down is used."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbart.functional.linear import contract
from jaxbart.functional.params import Params

# By path: `down` and `up` for each product in a layer, and the task's whole `head`.
Adapters = dict[str, Any]


class Frozen(NamedTuple):
    params: Params
    scale: float


def new_adapters(params: Params, rank: int, key: Array) -> Adapters:
    """`up` begins at zero, so the adapted model begins as the trained one."""
    adapters: Adapters = (
        {"head": jax.tree.map(jnp.copy, params["head"])} if "head" in params else {}
    )
    for index, (key_path, weight) in enumerate(jax.tree.leaves_with_path(params)):
        path = jax.tree_util.keystr(key_path, simple=True, separator="-")
        if "-layers-" in path and path.endswith("-weight"):
            outputs, inputs = weight.shape
            down = jax.random.normal(jax.random.fold_in(key, index), (rank, inputs))
            pair = {"down": down / math.sqrt(3 * inputs), "up": jnp.zeros((outputs, rank))}
            adapters[path.removesuffix("-weight")] = pair
    return adapters


def attach(frozen: Frozen, adapters: Adapters) -> Params:
    """Parameters for `TrainingBackend`, which applies an adapter without forming its full matrix."""

    def beside(linear: dict[str, Array], down: Array, up: Array) -> dict[str, Array]:
        return linear | {"down": down, "up": frozen.scale * up}

    return _adapt(frozen.params, adapters, beside)


def merge(frozen: Frozen, adapters: Adapters) -> Params:
    """Ordinary parameters that compute the same."""

    def added(linear: dict[str, Array], down: Array, up: Array) -> dict[str, Array]:
        return linear | {
            "weight": linear["weight"] + frozen.scale * contract("or,ri->oi", up, down)
        }

    return _adapt(frozen.params, adapters, added)


def _adapt(params: Params, adapters: Adapters, combine: Callable[..., Any]) -> Params:
    def visit(key_path: Any, node: Any) -> Any:
        path = jax.tree_util.keystr(key_path, simple=True, separator="-")
        return combine(node, **adapters[path]) if path in adapters else node

    adapted = jax.tree.map_with_path(
        visit, params, is_leaf=lambda x: isinstance(x, dict) and "weight" in x
    )
    return adapted | ({"head": adapters["head"]} if "head" in adapters else {})
