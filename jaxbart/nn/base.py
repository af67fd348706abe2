"""How a layer of `jaxbart.layers` becomes a Flax module, and a module a layer again."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxbart.functional.initializers import initial_value
from jaxbart.functional.params import Parameter, Params, Spec
from jaxbart.layers.base import Layer
from jaxbart.layers.replaced import Replaced


class Precisions(TypedDict, total=False):
    dtype: DTypeLike | None  # What to compute in and return. With None, results are float32.
    param_dtype: DTypeLike  # What parameters are stored in; float32 by default.


class LinearSettings(Precisions, total=False):
    """What a module passes on to each of its linear layers. See `Linear`."""

    kernel_init: Initializer | None
    bias_init: Initializer | None


class NormSettings(Precisions, total=False):
    scale_init: Initializer | None


class Module(nnx.Module):
    """Each subclass also inherits from a layer, whose methods it runs on `as_layers()`."""

    _for_layer: ClassVar[dict[type, type["Module"]]] = {}
    _layer: ClassVar[type[Layer]]

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        if Module in cls.__bases__:
            cls._layer = cls.__bases__[-1]
            Module._for_layer[cls._layer] = cls
            for name, method in inspect.getmembers(cls._layer, inspect.isfunction):
                is_public = name == "__call__" or not name.startswith("_")
                if is_public and getattr(cls, name) is method and name != "remat":
                    setattr(cls, name, _run_as_layers(method))

    def __init__(self) -> None:
        """A module with nothing in it yet."""

    @property
    def params(self) -> Any:
        """The parameters as plain dictionaries and lists, sharing this module's arrays."""
        return _values(self)

    def as_layers(self) -> Any:
        """The plain layer around the same arrays, with each child of the user's in a `Replaced`."""
        layer, parts = object.__new__(self._layer), {}
        for name, value in vars(self).items():
            if name.startswith(("_pytree", "__")):  # Flax's own.
                continue
            if isinstance(value, _PARTS) or (callable(value) and name != "dtype"):
                parts[name] = _as_part(value)
            else:
                vars(layer)[name] = value
        Layer.__init__(layer, **parts)
        vars(layer).update({name: getattr(self, name) for name in self._overridden()})
        return layer

    def _overridden(self) -> set[str]:
        """The methods that a user's subclass has in the place of ours."""
        ours = next(x for x in type(self).__mro__ if x.__module__.startswith("jaxbart."))
        users = (x for x in type(self).__mro__ if x not in ours.__mro__)
        names = {
            name for x in users for name, value in vars(x).items() if inspect.isfunction(value)
        }
        return {
            x for x in names if x == "__call__" or (hasattr(ours, x) and not hasattr(Module, x))
        }

    def _initialize(
        self,
        build: Callable[[Params], Layer],
        spec: Spec,
        rngs: nnx.Rngs | None,
        std: float = 0.0,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        **initializers: Initializer | None,
    ) -> None:
        """Become the layer that `build` makes of new parameters."""
        for name in initializers.keys() - _ROLES.keys():
            raise TypeError(f"{type(self).__name__} takes no argument {name}.")
        by_role, rngs = {_ROLES[k]: x for k, x in initializers.items()}, rngs or nnx.Rngs(0)

        def draw(parameter: Parameter) -> Array:
            if initializer := by_role.get(parameter.role):
                # Initialisers expect [in, out], and weights here are [out, in].
                return initializer(rngs.params(), parameter.shape[::-1], param_dtype).T
            key = rngs.params() if parameter.role in ("weight", "table") else None
            return initial_value(parameter, key, std).astype(param_dtype)

        self._become(build(jax.tree.map(draw, spec)), dtype)

    def _become(self, layer: Layer, dtype: DTypeLike | None = None) -> None:
        settings: dict[str, Any] = vars(layer) | {"dtype": dtype}
        for name in settings.pop("_part_names"):
            setattr(self, name, _as_flax(settings.pop(name), dtype))
        for name, value in settings.items():
            setattr(self, name, value)


_ROLES = {"kernel_init": "weight", "bias_init": "bias", "scale_init": "scale"}
_PARTS = (nnx.Variable, nnx.Module, list, jax.Array, np.ndarray)


def _run_as_layers(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(module: Module, *inputs: Any, **keywords: Any) -> Any:
        return method(module.as_layers(), *inputs, **keywords)

    return run


def _as_part(value: Any) -> Any:
    if isinstance(value, nnx.Variable):
        return value.get_value()
    if isinstance(value, nnx.List | list):
        return list(map(_as_part, value))
    if not isinstance(value, Module):
        return Replaced(value) if callable(value) or isinstance(value, nnx.Module) else value
    overridden = value._overridden()
    return Replaced(value, "__call__" not in overridden) if overridden else value.as_layers()


def blank[M: Module](cls: type[M]) -> M:
    """An instance with nothing in it, for which `cls.__init__` would have drawn weights."""
    module: Any = Module()
    object.__setattr__(module, "__class__", cls)
    return module


def _as_flax(part: Any, dtype: DTypeLike | None) -> Any:
    if isinstance(part, list):
        return nnx.List(_as_flax(each, dtype) for each in part)
    if not isinstance(part, Layer):
        return nnx.Param(part)
    module = blank(Module._for_layer[type(part)])
    module._become(part, dtype)
    return module


def _values(node: Any) -> Any:
    if isinstance(node, nnx.Param):
        return node.get_value()
    if isinstance(node, nnx.List):
        return [_values(child) for child in node]
    holders = (nnx.Param, nnx.List, nnx.Module)
    return {name: _values(part) for name, part in vars(node).items() if isinstance(part, holders)}
