"""What the modules share: their settings, and the bridge to dictionaries of parameters."""

from typing import Any, TypedDict

import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxbart.functional.initializers import initial_value
from jaxbart.functional.params import Parameter


class Precisions(TypedDict, total=False):
    dtype: DTypeLike | None  # What to compute in and return. With None, results are float32.
    param_dtype: DTypeLike  # What parameters are stored in; float32 by default.


class LinearSettings(Precisions, total=False):
    """What a module passes on to each of its linear layers. See `Linear`."""

    kernel_init: Initializer | None
    bias_init: Initializer | None


class Module(nnx.Module):
    """A module whose attributes are named as its function's parameters are."""

    @property
    def params(self) -> Any:
        """The parameters as plain dictionaries and lists, sharing this module's arrays."""
        return _values(self)


def new_param(
    parameter: Parameter,
    initializer: Initializer | None = None,
    *,
    std: float = 0.02,
    param_dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs | None = None,
) -> nnx.Param[Array]:
    """The value that `parameter` describes, unless there is an `initializer`."""
    is_random = initializer is not None or parameter.initial == "normal"
    key = (rngs or nnx.Rngs(0)).params() if is_random else None
    if initializer is None or key is None:
        return nnx.Param(initial_value(parameter, key, std).astype(param_dtype))
    # Initialisers expect [in, out], and weights here are [out, in].
    return nnx.Param(initializer(key, parameter.shape[::-1], param_dtype).T)


def _values(node: Any) -> Any:
    if isinstance(node, nnx.Param):
        return node.get_value()
    if isinstance(node, nnx.List):
        return [_values(child) for child in node]
    holders = (nnx.Param, nnx.List, nnx.Module)
    return {name: _values(part) for name, part in vars(node).items() if isinstance(part, holders)}


def assign(node: Any, values: Any) -> None:
    """The reverse of `Module.params`."""
    if isinstance(node, nnx.Param):
        node.set_value(values)
    elif isinstance(node, nnx.List):
        for child, value in zip(node, values, strict=True):
            assign(child, value)
    else:
        for name in _values(node):
            assign(getattr(node, name), values[name])
