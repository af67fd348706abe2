"""A module's architecture as text, so that two can be compared, now or after a save."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxbart.config import DROPOUTS

_MODES = ("deterministic", "use_running_average", "precision")
# Saved weights fit a module whatever these are.
NOT_IN_WEIGHTS = (*DROPOUTS, "dropout_rate", "rate", "init_std", "dtype", "param_dtype")


def describe(module: Any) -> dict[str, str]:
    """Each layer's class and plain settings, and each variable's shape, by dotted path."""
    described: dict[str, str] = {}

    def visit(node: Any, path: str) -> None:
        if isinstance(node, nnx.Variable):
            described[path] = f"{type(node).__name__}{list(np.shape(jax.tree.leaves(node)[0]))}"
        elif isinstance(node, nnx.Module) or _is_dataclass_instance(node):
            is_ours = type(node).__module__.startswith("jaxbart.")
            described[f"{path}.class".lstrip(".")] = "jaxbart " * is_ours + type(node).__name__
            for name, part in vars(node).items():
                if not (name.startswith(("_pytree", "__")) or name in _MODES):
                    visit(part, f"{path}.{name.lstrip('_')}".lstrip("."))
        elif isinstance(node, int | float | str | None):
            described[path] = repr(float(node) if type(node) is int else node).removesuffix(".0")
        elif isinstance(node, list | tuple):
            described[f"{path}.length"] = str(len(node))
            for index, part in enumerate(node):
                visit(part, f"{path}.{index}")
        else:
            described[path] = getattr(node, "__name__", type(node).__name__)

    visit(module, "")
    return described


def _is_dataclass_instance(node: Any) -> bool:
    return (
        dataclasses.is_dataclass(node) and hasattr(node, "__dict__") and not isinstance(node, type)
    )
