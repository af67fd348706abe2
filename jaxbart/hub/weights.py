"""Load parameters strictly, converting one tensor at a time to the precision asked for."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxbart.config import Config, Precision
from jaxbart.errors import JaxbartError
from jaxbart.functional.linear import Int8Matrix, Weight, quantize
from jaxbart.functional.transformer import Params
from jaxbart.hub.bart import IGNORED, PREFIX, Stored, bart_layout
from jaxbart.hub.tensors import Tensors

_ALIGNMENT = 64
_ROWS_AT_ONCE = 128  # Few enough that quantising them stays in the cache.


def load_params(folder: Path, config: Config, precision: Precision) -> Params:
    tensors, layout = Tensors(folder, PREFIX), bart_layout(config)
    _check_contents(tensors, jax.tree.leaves(layout))

    def load(stored: Stored) -> Weight:
        shape = list(stored.shape)
        shape[0] = shape[0] * (1 if stored.is_tied else len(stored.names)) - stored.skipped_rows
        parts = _read_parts(tensors, stored)
        return assemble(parts, tuple(shape), precision if stored.is_weight else "float32")

    return cast(Params, jax.tree.map(load, layout))


def assemble(parts: Iterator[np.ndarray], shape: tuple[int, ...], precision: Precision) -> Weight:
    """Join float32 `parts` along their first axis, as one parameter on the device."""
    values = _aligned(shape, precision)
    scale = np.empty((shape[0], 1), np.float32)
    row = 0
    for part in parts:
        if precision == "int8":
            for start in range(0, len(part), _ROWS_AT_ONCE):
                rows = cast(jax.Array, part[start : start + _ROWS_AT_ONCE])
                place = slice(row + start, row + start + len(rows))
                values[place], scale[place] = quantize(rows)
        else:
            values[row : row + len(part)] = part
        row += len(part)
    return cast(Weight, jax.device_put(Int8Matrix(values, scale) if precision == "int8" else values))  # type: ignore[arg-type]


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """JAX on a CPU adopts an aligned array without a copy, and keeps NumPy's huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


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
