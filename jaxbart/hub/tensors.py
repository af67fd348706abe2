"""Named tensors from safetensors files, whole or in shards. Nothing is unpickled or run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxbart.errors import JaxbartError
from jaxbart.hub.settings import read_json_object

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


class Tensors:
    """Reads one tensor at a time. Files are not mapped, so they do not count as our memory."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder = folder
        self._places: dict[str, tuple[Path, Any, str]] = {}
        for path in _weight_files(folder):
            with _blaming(path):
                file = safe_open(path, "numpy", backend="pread")
            for stored_name in file.keys():  # noqa: SIM118  (not a dictionary)
                name = stored_name.removeprefix(prefix)
                if name in self._places:
                    raise JaxbartError(f"{folder} stores {name} twice; save the model again.")
                self._places[name] = (path, file, stored_name)

    @property
    def names(self) -> set[str]:
        return set(self._places)

    def shape(self, name: str) -> tuple[int, ...]:
        _, file, stored_name = self._places[name]
        return tuple(file.get_slice(stored_name).get_shape())

    def read(self, name: str) -> np.ndarray:
        """The tensor as float32, whichever float type it is stored in."""
        path, file, stored_name = self._places[name]
        if (kind := file.get_slice(stored_name).get_dtype()) not in _FLOAT_TYPES:
            raise JaxbartError(f"{path} stores {name} as {kind}; use a checkpoint of floats.")
        with _blaming(path):
            tensor: np.ndarray = file.get_tensor(stored_name).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise JaxbartError(f"{path} has NaN or infinity in {name}; download or save it again.")
        return tensor


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise JaxbartError(
            f"{path} is damaged or incomplete ({error}); delete it, then download or save it again."
        ) from None


def _weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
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
