"""The tensors in a folder's files of weights: safetensors, PyTorch's, or a Flax msgpack."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxbart.errors import JaxbartError
from jaxbart.hub import pytorch
from jaxbart.hub.pickles import ForbiddenPickleError
from jaxbart.storage import read_json_object

WEIGHTS_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
# In order of preference.
MODEL_FILES = (
    WEIGHTS_FILE,
    WEIGHTS_FILE + INDEX_SUFFIX,
    "pytorch_model.bin",
    "pytorch_model.bin" + INDEX_SUFFIX,
    "flax_model.msgpack",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FLOAT_TYPES = ("F32", "F16", "BF16", "F64", "float32", "float16", "bfloat16", "float64")


class Tensor(NamedTuple):
    """A tensor that has not been read yet. `read` gives it in float32.

    Tensors that have the same `origin` hold the same values.
    """

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    origin: Hashable | None = None


class _Raw(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str
    read: Callable[[], np.ndarray]


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in MODEL_FILES)


def stored_tensors(
    folder: Path, choices: Sequence[str] = MODEL_FILES
) -> Iterator[tuple[str, Tensor]]:
    """The names and tensors in the first of `choices` that `folder` has."""
    chosen = next((folder / name for name in choices if (folder / name).exists()), None)
    if chosen is None:
        names = " or ".join(name for name in choices if not name.endswith(INDEX_SUFFIX))
        raise JaxbartError(f"{folder} has no {names}; download or save the model again.")
    suffix = Path(chosen.name.removesuffix(INDEX_SUFFIX)).suffix
    reader = {".safetensors": _safetensors, ".bin": _pytorch, ".msgpack": _flax}[suffix]
    for path in _shards(chosen) if chosen.name.endswith(INDEX_SUFFIX) else [chosen]:
        with _blaming(path):
            version, found = _version_of(path), list(reader(path))
        for raw in found:
            origin = version and (version, raw.name)
            yield raw.name, Tensor(raw.shape, partial(_read_floats, path, raw), origin)


def _version_of(path: Path) -> Hashable | None:
    """What any change to the file changes; None while a second change could get the same time."""
    status = path.stat()
    tick = 0.02 if status.st_ctime_ns % 10**7 else 2  # Some file systems count whole seconds.
    if time.time() - status.st_ctime < tick:
        return None
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return str(path.resolve()), status.st_ino, status.st_size, times


def _read_floats(path: Path, raw: _Raw) -> np.ndarray:
    if raw.kind not in _FLOAT_TYPES:
        raise JaxbartError(f"{path} stores {raw.name} as {raw.kind}; use a checkpoint of floats.")
    with _blaming(path), np.errstate(all="ignore"):
        tensor = raw.read().astype(np.float32, copy=False)
    if not np.isfinite(tensor).all():
        raise JaxbartError(f"{path} has NaN or infinity in {raw.name}; download or save it again.")
    return tensor


def _safetensors(path: Path) -> Iterator[_Raw]:
    file = safe_open(path, "numpy", backend="pread")
    for name in file.keys():  # noqa: SIM118  (not a dictionary)
        header = file.get_slice(name)
        shape, read = tuple(header.get_shape()), partial(file.get_tensor, name)
        yield _Raw(name, shape, header.get_dtype(), read)


def _pytorch(path: Path) -> Iterator[_Raw]:
    views, read_bytes = pytorch.open_pytorch(path)
    for name, view in views.items():
        yield _Raw(name, view.shape, view.storage.dtype.name, partial(view.read, read_bytes))


def _flax(path: Path) -> Iterator[_Raw]:
    """The format has no index, so the whole file is read at once."""
    from flax import serialization, traverse_util

    tree = serialization.msgpack_restore(path.read_bytes())
    for name, leaf in traverse_util.flatten_dict(tree, sep=".").items():
        array = np.asarray(leaf).T if name.endswith(".kernel") else np.asarray(leaf)
        yield _Raw(name, array.shape, array.dtype.name, array.view)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ForbiddenPickleError as error:
        raise JaxbartError(
            f"{path} holds more than tensors ({str(error)!r:.80}), and jaxbart runs nothing from "
            "a file. If you trust it, load it in PyTorch and call `save_pretrained`."
        ) from None
    except (*pytorch.FAULTS, SafetensorError, OSError, AssertionError) as error:
        raise JaxbartError(
            f"{path} is damaged or incomplete ({error!s:.200}); delete it, then download or save "
            "it again. In a Git clone, run `git lfs pull`."
        ) from None


def shard_names(index: Path) -> list[str]:
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise JaxbartError(f"{index} has no weight_map; download or save the model again.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise JaxbartError(f"{index} points to {name!r}; shards must lie beside their index.")
    return sorted(set(shards.values()))


def _shards(index: Path) -> list[Path]:
    shards = [index.parent / name for name in shard_names(index)]
    for shard in shards:
        if not shard.is_file():
            raise JaxbartError(
                f"{index.parent} lacks the shard {shard.name}; download or copy it again."
            )
    return shards
