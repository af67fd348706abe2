"""Load parameters strictly, converting a few tensors at a time to the precision asked for."""

import itertools
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jaxbart import cache
from jaxbart.backends.narrowing import Narrower
from jaxbart.config import Config, Precision
from jaxbart.engine.fingerprint import fingerprint
from jaxbart.errors import JaxbartError
from jaxbart.functional.int8 import RotatedMatrix
from jaxbart.functional.params import Params
from jaxbart.host import require_memory, usable_cores
from jaxbart.hub.family import Family, Stored
from jaxbart.hub.large_inputs import norms_before, round_again
from jaxbart.hub.tensors import Tensors

_ALIGNMENT = 64
_MOST_THREADS = 4  # Each holds a tensor in float32.
_FEWEST_WEIGHTS_KEPT = 10**7  # Fewer are quantised as quickly as they are found.


class _NotFloat16Error(Exception):
    """Storing a weight as float16 would change it."""


def load_params(
    tensors: Tensors, family: Family, config: Config, precision: Precision, *, compact: bool
) -> Params:
    """With `compact`, float32 weights are stored as float16 if that changes no bit of any.

    That holds for models trained in float16, as BART was, and halves what a step reads.
    """
    layout = family.layout(config)
    _check_contents(tensors, jax.tree.leaves(layout), family.ignored)
    read = partial(_read_parts, tensors)
    if compact and precision == "float32":
        with suppress(_NotFloat16Error):
            return build_params(layout, "float16", read)
    if precision != "int8":
        return build_params(layout, precision, read)
    norms = dict(norms_before(layout, config))
    return build_params(layout, precision, read, norms, _cache_entry(tensors, layout, norms))


def _cache_entry(tensors: Tensors, layout: Any, norms: Mapping[Stored, Stored]) -> Path | None:
    """Where the int8 form of these tensors is kept, if it is worth keeping."""
    leaves = jax.tree.leaves(layout)
    origins = {name: tensor.origin for name, tensor in tensors.by_name.items()}
    is_large = sum(math.prod(x.shape) for x in leaves) >= _FEWEST_WEIGHTS_KEPT
    if not (is_large and all(origins.values()) and (folder := cache.folder_for("weights"))):
        return None
    name = fingerprint((leaves, norms, origins))
    return folder / name if name else None


def build_params(
    layout: Any,
    weight_type: str,
    read: Callable[[Stored], Iterable[np.ndarray]],
    norms: Mapping[Stored, Stored] | None = None,
    cache_entry: Path | None = None,
) -> Params:
    """Fill `layout` with the float32 parts that `read` gives for each parameter.

    Args:
        layout, weight_type: the parameters, and the type of those that are weights.
        read: is called from several threads.
        norms: the scales that guide the rounding of int8 weights.
        cache_entry: where the result may be found, or else is kept.
    """
    leaves, structure = jax.tree.flatten(layout)
    memory, arrays = _allocate(leaves, weight_type)
    narrower = Narrower()

    def fill(job: tuple[Stored, Any]) -> None:
        stored, whole = job
        norm = (norms or {}).get(stored)
        _fill(whole, read(stored), narrower, next(iter(read(norm))) if norm else None)

    if not cache_entry or cache.fetch(cache_entry, into=memory) is None:
        # The largest first, while the allocation is still untouched and so takes no memory.
        jobs = sorted(zip(leaves, arrays, strict=True), key=lambda job: -math.prod(job[0].shape))
        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
            list(pool.map(fill, jobs))
        if cache_entry:
            threading.Thread(target=cache.keep, args=(cache_entry, memory)).start()
    return cast(Params, jax.device_put(jax.tree.unflatten(structure, arrays)))


def _allocate(leaves: list[Stored], weight_type: str) -> tuple[np.ndarray, list[Any]]:
    """One block of bytes, and within it an array for each parameter.

    Being large, the block gets huge pages, which load and stream faster, and JAX on a CPU adopts
    its aligned pieces without a copy.
    """

    def parts_of(stored: Stored) -> Any:
        whole = jax.ShapeDtypeStruct(stored.shape, weight_type if stored.is_weight else "float32")
        scale: Any = jax.ShapeDtypeStruct((stored.shape[0], 1), np.float32)
        return RotatedMatrix(cast(Any, whole), scale) if whole.dtype == np.int8 else whole

    parts, structure = jax.tree.flatten(list(map(parts_of, leaves)))
    sizes = [part.size * part.dtype.itemsize for part in parts]
    *starts, total = itertools.accumulate((x + -x % _ALIGNMENT for x in sizes), initial=0)
    require_memory(total, None, "The model", "use a lower precision or a smaller model")
    memory = np.empty(total + _ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :][:total]
    arrays = [
        memory[start : start + size].view(part.dtype).reshape(part.shape)
        for part, start, size in zip(parts, starts, sizes, strict=True)
    ]
    return memory, jax.tree.unflatten(structure, arrays)


def _fill(
    whole: Any, parts: Iterable[np.ndarray], narrower: Narrower, norm_scale: np.ndarray | None
) -> None:
    row = 0
    for part in parts:
        place = slice(row, row := row + len(part))
        if isinstance(whole, RotatedMatrix):
            values, scale = (np.asarray(array[place]) for array in whole)
            narrower.to_rotated_int8(part, values, scale)
            if norm_scale is not None:
                round_again(part, norm_scale, values, scale)
        elif whole.dtype != np.float16:
            whole[place] = part
        elif not narrower.to_float16(part, whole[place]):
            raise _NotFloat16Error


def _read_parts(tensors: Tensors, stored: Stored) -> Iterator[np.ndarray]:
    if stored.zero_if_absent and stored.names[0] not in tensors.by_name:
        return iter([np.zeros(stored.shape, np.float32)])
    return (
        np.zeros(stored.file_shape(name), np.float32)
        if name in stored.unstored
        else stored.from_file(name, tensors.read(name))
        for name in stored.names
    )


def _check_contents(tensors: Tensors, layout: list[Stored], ignored: str) -> None:
    """Refuse a missing, misshapen or unused tensor before any is read."""

    def refuse(fault: str) -> JaxbartError:
        return JaxbartError(
            f"The checkpoint in {tensors.folder} does not match its config.json: {fault}. "
            "Download or save both again, or correct its architectures."
        )

    present, missing = tensors.names, []
    for stored in layout:
        found = present.intersection(stored.names)
        if not stored.zero_if_absent:
            missing += [name for name in stored.names if name not in {*found, *stored.unstored}]
        for name in sorted(found):
            if tensors.shape(name) not in (shape := stored.file_shape(name), (1, *shape)):
                raise refuse(f"{name} has shape {tensors.shape(name)}, not {shape}")
    if missing:
        raise refuse(f"it lacks {_some(missing)}")
    unused = present - {name for stored in layout for name in stored.names}
    if unexpected := sorted(name for name in unused if not re.fullmatch(ignored, name)):
        raise refuse(f"the model has no place for {_some(unexpected)}")


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
