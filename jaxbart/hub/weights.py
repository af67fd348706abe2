"""Load parameters strictly, converting one tensor at a time to the precision asked for."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jaxbart.config import Config, Precision
from jaxbart.errors import JaxbartError
from jaxbart.functional.linear import Int8Matrix, quantize
from jaxbart.functional.transformer import Params
from jaxbart.hub.bart import IGNORED, PREFIX, Stored, bart_layout
from jaxbart.hub.tensors import Tensors

_ALIGNMENT = 64
_ROWS_AT_ONCE = 128  # Few enough that quantising them stays in the cache.


def load_params(folder: Path, config: Config, precision: Precision) -> Params:
    tensors, layout = Tensors(folder, PREFIX), bart_layout(config)
    _check_contents(tensors, jax.tree.leaves(layout))
    return build_params(layout, precision, lambda stored: _read_parts(tensors, stored))


def build_params(
    layout: Any, precision: Precision, read: Callable[[Stored], Iterable[np.ndarray]]
) -> Params:
    """Fill `layout` with the float32 parts that `read` gives for each parameter.

    All parameters share one allocation. Being large, it gets huge pages, which load and stream
    faster, and JAX on a CPU adopts its aligned pieces without a copy.
    """
    leaves, structure = jax.tree.flatten(layout)
    dtypes = [np.dtype(precision if stored.is_weight else "float32") for stored in leaves]
    sizes = [
        math.prod(x.joined_shape) * dtype.itemsize for x, dtype in zip(leaves, dtypes, strict=True)
    ]
    memory = np.empty(sum(sizes) + _ALIGNMENT * len(sizes), np.uint8)
    arrays = []
    for stored, dtype, size in zip(leaves, dtypes, sizes, strict=True):
        piece, memory = np.split(memory[-memory.ctypes.data % _ALIGNMENT :], [size])
        arrays.append(_fill(piece.view(dtype).reshape(stored.joined_shape), read(stored)))
    return cast(Params, jax.device_put(structure.unflatten(arrays)))


def _fill(values: Any, parts: Iterable[Any]) -> Any:
    is_int8, row = values.dtype == np.int8, 0
    scale: Any = np.empty((len(values), 1), np.float32)
    for part in parts:
        step = _ROWS_AT_ONCE if is_int8 else len(part)
        for start in range(0, len(part), step):
            rows = part[start : start + step]
            place = slice(row, row := row + len(rows))
            if is_int8:
                values[place], scale[place] = quantize(rows)
            else:
                values[place] = rows
    return Int8Matrix(values, scale) if is_int8 else values


def _read_parts(tensors: Tensors, stored: Stored) -> Iterator[np.ndarray]:
    names = [name for name in stored.names if name in tensors.names]
    if not names:
        yield np.zeros(stored.shape, np.float32)
    elif stored.is_tied:
        first = tensors.read(names[0])
        for name in names[1:]:
            if not np.array_equal(first, tensors.read(name)):
                raise JaxbartError(
                    f"In {tensors.folder}, {name} differs from {names[0]}; jaxbart needs a "
                    "checkpoint with tied embeddings."
                )
        yield first
    else:
        for name in names:
            yield tensors.read(name).reshape(stored.shape)[stored.skipped_rows :]


def _check_contents(tensors: Tensors, layout: list[Stored]) -> None:
    """Refuse a missing, misshapen or unused tensor before any is read."""

    def refuse(fault: str) -> JaxbartError:
        return JaxbartError(
            f"The checkpoint in {tensors.folder} does not match its config.json: {fault}. "
            "Download or save both again."
        )

    present, missing = tensors.names, []
    for stored in layout:
        found = present.intersection(stored.names)
        if not (stored.zero_if_absent or (stored.is_tied and found)):
            missing += [name for name in stored.names if name not in found]
        for name in sorted(found):
            if tensors.shape(name) not in (stored.shape, (1, *stored.shape)):
                raise refuse(f"{name} has shape {tensors.shape(name)}, not {stored.shape}")
    if missing:
        raise refuse(f"it lacks {_some(missing)}")
    if unused := present - IGNORED - {name for stored in layout for name in stored.names}:
        raise refuse(f"the model has no place for {_some(sorted(unused))}")


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
