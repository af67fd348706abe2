"""The bridge between Flax modules and the parameter dictionaries of `jaxbart.functional`."""

from typing import Any

from flax import nnx


class Module(nnx.Module):
    """A module whose attributes are named as its function's parameters are."""

    @property
    def params(self) -> Any:
        """The parameters as plain dictionaries and lists, sharing this module's arrays."""
        return _values(self)


def _values(node: Any) -> Any:
    if isinstance(node, nnx.Param):
        return node.get_value()
    if isinstance(node, nnx.List):
        return [_values(child) for child in node]
    holders = (nnx.Param, nnx.List, Module)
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
