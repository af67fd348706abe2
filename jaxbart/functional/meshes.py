"""Running inside `shard_map`, and on the explicit axes that `jax.make_mesh` gives by default."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def on_any_mesh[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Let XLA choose the shardings inside a function of some weights and a batch.

    With explicit axes, every lookup and matrix multiplication would have to name its result's
    sharding, also in a user's own layers.
    Every result is divided along its first axis as the batch was.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        meshes = (jax.typeof(x).sharding.mesh for x in arrays.values())
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*args, **kwargs)

        def call(arrays: dict[int, Any]) -> R:
            args, kwargs = jax.tree.unflatten(
                structure, [arrays.get(i, x) for i, x in enumerate(leaves)]
            )
            return function(*args, **kwargs)

        batch = (args[1:], {name: x for name, x in kwargs.items() if name != "params"})
        rows = NamedSharding(mesh, _rows_of(batch))
        result: R = jax.jit(jax.sharding.auto_axes(call, out_sharding=rows))(arrays)
        return result

    return run


def _rows_of(batch: Any) -> PartitionSpec:
    arrays = [x for x in jax.tree.leaves(batch) if isinstance(x, jax.Array) and x.ndim > 1]
    return PartitionSpec(jax.typeof(arrays[0]).sharding.spec[0]) if arrays else PartitionSpec()


def varying_alike[Tree](tree: Tree, like: Any = None) -> Tree:
    """Inside `shard_map`, mark every array as differing between devices wherever any of them does.

    JAX wants that of the results of two branches, and of a loop's state before and after a step.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    axes = {axis for x in jax.tree.leaves((tree, like)) for axis in _varying_axes(x)}
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - _varying_axes(x))), to="varying"), tree
    )


def _varying_axes(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying
