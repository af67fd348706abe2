"""What every layer is: a pytree of named parts, with plain attributes for its settings."""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import DTypeLike

# A layer of ours, or a `Replaced` around whatever a user has put in its place.
Child = Callable[..., Any]


class Layer:
    """Its parts are arrays and other layers, named as in the dictionary of parameters."""

    dtype: DTypeLike | None = None  # What to compute in and return. With None, the caller decides.
    reads_positions = False  # Whether it needs more than the distances between its tokens.

    def __init__(self, **parts: Any) -> None:
        self._part_names = tuple(sorted(parts))
        vars(self).update(parts)

    @property
    def params(self) -> Any:
        """The parameters as plain dictionaries and lists, sharing this layer's arrays."""
        return {name: _params_of(getattr(self, name)) for name in self._part_names}


def _params_of(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_params_of, part))
    return part.params if isinstance(part, Layer) else part


def pytree[L: Layer](cls: type[L]) -> type[L]:
    """Register a class of layer with JAX: its parts are traced, and its settings are static."""

    def flatten(layer: L) -> Any:
        settings = dict(vars(layer))
        parts = [(jax.tree_util.GetAttrKey(x), settings.pop(x)) for x in layer._part_names]
        return parts, tuple(sorted(settings.items()))

    def unflatten(settings: Any, parts: Any) -> L:
        layer = object.__new__(cls)
        vars(layer).update(settings)
        vars(layer).update(zip(layer._part_names, parts, strict=True))
        return layer

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls
