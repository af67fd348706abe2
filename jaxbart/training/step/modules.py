"""A user's Flax module, taken apart for the steps and put together again inside them."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import jaxbart.nn  # noqa: F401  It explains a broken Flax in one line.

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxbart.engine.examples import Batch
from jaxbart.errors import JaxbartError
from jaxbart.layers.context import Context
from jaxbart.nn import description
from jaxbart.training.step.freezing import (
    ByPath,
    FrozenByPath,
    by_path,
    dotted,
    partition,
    trained_paths,
)
from jaxbart.training.step.learner import Learner

SETTING = "the setting "
_MODES = ("deterministic", "use_running_average")  # What `train()` and `eval()` set.


def split_module(module: Any, freeze: Sequence[str]) -> tuple[ByPath, FrozenByPath]:
    """Each `nnx.Param` is trained unless it is frozen. Other variables are constants."""
    parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
    graph, params, streams, constants = parts
    for path in _arrays(nnx.state(module, nnx.BatchStat)):
        raise JaxbartError(
            f"The module's {path} is a batch statistic, which padding and packing would distort; "
            "use a norm over each token, such as nnx.LayerNorm."
        )
    arrays = _arrays(params)
    trained, frozen = partition(arrays | _arrays(constants), trained_paths(arrays, freeze))
    layouts = [(jax.tree.structure(x), list(_arrays(x))) for x in (params, constants)]

    def assemble(arrays: ByPath, dropout_key: Array | None) -> Any:
        states = [
            jax.tree.unflatten(structure, map(arrays.get, paths)) for structure, paths in layouts
        ]
        copy = nnx.merge(graph, *states, _reseeded(streams, dropout_key))
        copy.eval() if dropout_key is None else copy.train()
        return copy

    return trained, FrozenByPath(frozen, assemble)


def copy_params(source: Any, destination: Any) -> None:
    nnx.update(destination, jax.tree.map(jnp.asarray, nnx.state(source, nnx.Param)))


def copy_matching(params: Any, module: Any) -> list[str]:
    """Copy each array into the module's weight of the same path and shape. Returns those left.

    A layer that the module wraps is found too, as `expand.weight` is at `expand.base.weight`,
    unless the wrapper has several weights that could be meant.
    """
    flat = nnx.to_flat_state(nnx.state(module, nnx.Param))
    weights = {".".join(map(str, path)): variable for path, variable in flat}
    arrays, unused = by_path(params), []
    wrapped: dict[str, list[str]] = {}
    for path in weights.keys() - arrays.keys():
        names = path.split(".")
        cuts = itertools.combinations(range(1, len(names)), 2)
        for shorter in {".".join(names[:start] + names[end:]) for start, end in cuts}:
            wrapped.setdefault(shorter, []).append(path)
    for path, array in arrays.items():
        places = [path] if path in weights else wrapped.get(path, [])
        fitting = [weights[x] for x in places if weights[x].shape == array.shape]
        if len(fitting) == 1:
            fitting[0].set_value(jnp.asarray(array, fitting[0].dtype))
        else:
            unused.append(path)
    return unused


def require_stateless(module: Any, batch: Batch) -> None:
    """Refuse a module that a forward pass changes: each step would forget the change."""

    def watched(trained: ByPath, frozen: FrozenByPath, batch: Batch, key: Array) -> None:
        copy = frozen.attach(trained, key).ignoring_sown()
        before = _arrays(nnx.state(copy, nnx.Not(nnx.RngState)))
        model = Learner(copy, Context())
        (model.hidden_states if copy.config.head == "none" else model.logits)(batch, key)
        for path, array in _arrays(nnx.state(copy, nnx.Not(nnx.RngState))).items():
            if array is not before.get(path):
                raise JaxbartError(
                    f"The module changes its {path} when it is called, and training keeps only "
                    "parameters; make that child free of state."
                )

    jax.eval_shape(watched, *split_module(module, ()), batch, jax.random.key(0))


def describe(module: Any, freeze: Sequence[str]) -> dict[str, str]:
    """What another module must share with this one to resume its run, by path."""
    trained, frozen = split_module(module, freeze)
    described = {f"config.{k}": repr(x) for k, x in asdict(module.config).items()}
    described |= {f"{SETTING}{path}": x for path, x in description.describe(module).items()}
    described |= replaced_children(module)
    described |= {path: f"{x.dtype}{list(x.shape)}" for path, x in trained.items()}
    for path, array in frozen.arrays.items():
        digest = hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:12]
        described[path] = f"frozen {array.dtype}{list(array.shape)} with the digest {digest}"
    return described


def replaced_children(module: Any) -> dict[str, str]:
    """The class and plain settings of each child that is not one of ours, by path."""
    described = {}
    for path, child in nnx.iter_modules(module):
        if not (type(child) is nnx.List or type(child).__module__.startswith("jaxbart.")):
            settings = ", ".join(
                f"{name}={value!r}"
                for name, value in sorted(vars(child).items())
                if isinstance(value, int | float | str) and name[0] != "_" and name not in _MODES
            )
            described[".".join(map(str, path))] = f"{type(child).__name__}({settings})"
    return described


def _arrays(state: Any) -> ByPath:
    leaves = jax.tree.leaves_with_path(state)
    return {dotted(key_path).removesuffix(".value"): leaf for key_path, leaf in leaves}


def _reseeded(streams: Any, dropout_key: Array | None) -> Any:
    """The keys of `nnx.Dropout` and the like come from the step's, so resuming repeats them."""
    leaves, structure = jax.tree.flatten(streams)
    for index, leaf in enumerate(leaves):
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[index] = jnp.zeros(leaf.shape, leaf.dtype)  # How many keys were drawn.
        elif dropout_key is not None:
            # Counting down keeps these apart from the keys that our own layers split off.
            leaves[index] = jax.random.split(
                jax.random.fold_in(dropout_key, 2**31 - 1 - index), leaf.shape
            )
    return jax.tree.unflatten(structure, leaves)
