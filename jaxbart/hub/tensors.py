"""Named tensors from safetensors files or from a Flax msgpack. Nothing is unpickled or run."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxbart.errors import JaxbartError
from jaxbart.storage import read_json_object

WEIGHTS_FILE, FLAX_FILE = "model.safetensors", "flax_model.msgpack"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16", "F64", "float32", "float16", "bfloat16", "float64")
# What old BERT files and the Flax classes call a layer's weight and bias.
_OTHER_WEIGHT_NAME = re.compile(r"(?<=\.)(gamma|kernel|embedding|scale)$")
_OTHER_BIAS_NAME = re.compile(r"(?<=\.)beta$")


class _Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    kind: str
    read: Callable[[], np.ndarray]


class Tensors:
    """Reads one tensor at a time. Files are not mapped, so they do not count as our memory."""

    def __init__(self, folder: Path, prefix: str, *, rename: bool = True) -> None:
        self.folder = folder
        self._entries: dict[str, _Entry] = {}
        only_flax = (folder / FLAX_FILE).exists() and not has_safetensors(folder)
        for name, entry in (_flax_entries if only_flax else _safetensors_entries)(folder):
            name = name.removeprefix(prefix)
            if rename:
                name = _OTHER_BIAS_NAME.sub("bias", _OTHER_WEIGHT_NAME.sub("weight", name))
            if name in self._entries:
                raise JaxbartError(f"{folder} stores {name} twice; save the model again.")
            self._entries[name] = entry

    @property
    def names(self) -> set[str]:
        return set(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def read(self, name: str) -> np.ndarray:
        """The tensor as float32, whichever float type it is stored in."""
        path, _, kind, read = self._entries[name]
        if kind not in _FLOAT_TYPES:
            raise JaxbartError(f"{path} stores {name} as {kind}; use a checkpoint of floats.")
        with _blaming(path):
            tensor = read().astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise JaxbartError(f"{path} has NaN or infinity in {name}; download or save it again.")
        return tensor


def has_safetensors(folder: Path) -> bool:
    return (folder / WEIGHTS_FILE).exists() or (folder / _INDEX_FILE).exists()


def _safetensors_entries(folder: Path) -> Iterator[tuple[str, _Entry]]:
    for path in _weight_files(folder):
        with _blaming(path):
            file = safe_open(path, "numpy", backend="pread")
        for name in file.keys():  # noqa: SIM118  (not a dictionary)
            header = file.get_slice(name)
            shape, read = tuple(header.get_shape()), partial(file.get_tensor, name)
            yield name, _Entry(path, shape, header.get_dtype(), read)


def _flax_entries(folder: Path) -> Iterator[tuple[str, _Entry]]:
    """The format has no index, so the whole file is read at once."""
    from flax import serialization, traverse_util

    path = folder / FLAX_FILE
    with _blaming(path, ValueError, TypeError, AssertionError):
        tree = traverse_util.flatten_dict(serialization.msgpack_restore(path.read_bytes()), sep=".")
    for name, leaf in tree.items():
        array = np.asarray(leaf).T if name.endswith(".kernel") else np.asarray(leaf)
        yield name, _Entry(path, array.shape, array.dtype.name, array.view)


@contextmanager
def _blaming(path: Path, *faults: type[Exception]) -> Iterator[None]:
    faults += (SafetensorError, OSError)
    try:
        yield
    except faults as error:
        raise JaxbartError(
            f"{path} is damaged or incomplete ({error}); delete it, then download or save it again."
        ) from None


def _weight_files(folder: Path) -> list[Path]:
    whole, index = folder / WEIGHTS_FILE, folder / _INDEX_FILE
    if whole.exists():
        return [whole]
    if not index.exists():
        raise JaxbartError(
            f"{folder} has no model.safetensors. Download it again or, if its weights are a "
            "pytorch_model.bin, convert them to safetensors: load the model in `transformers` "
            "and call `save_pretrained`."
        )
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise JaxbartError(f"{index} has no weight_map; download or save the model again.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise JaxbartError(f"{index} points to {name!r}; shards must lie beside their index.")
        if not (folder / name).is_file():
            raise JaxbartError(f"{folder} lacks the shard {name}; download or copy it again.")
    return [folder / name for name in sorted(set(shards.values()))]
