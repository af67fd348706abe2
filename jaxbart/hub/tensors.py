"""A checkpoint's tensors, under the names that its family's table uses."""

import re
from pathlib import Path

import numpy as np

from jaxbart.errors import JaxbartError
from jaxbart.hub.weight_files import Tensor, stored_tensors

# What old BERT files and the Flax classes call a layer's weight and bias.
_OTHER_WEIGHT_NAME = re.compile(r"(?<=\.)(gamma|kernel|embedding|scale)$")
_OTHER_BIAS_NAME = re.compile(r"(?<=\.)beta$")


class Tensors:
    """Reads one tensor at a time. Files are not mapped, so they do not count as our memory.

    Args:
        folder: holds the files of weights.
        prefix: is taken off the names that have it.
        rename: whether older names for a weight or a bias become today's.
    """

    def __init__(self, folder: Path, prefix: str, *, rename: bool = True) -> None:
        self.folder = folder
        self.by_name: dict[str, Tensor] = {}  # An adapter replaces some.
        for name, tensor in stored_tensors(folder):
            name = name.removeprefix(prefix)
            if rename:
                name = _OTHER_BIAS_NAME.sub("bias", _OTHER_WEIGHT_NAME.sub("weight", name))
            if name in self.by_name:
                raise JaxbartError(f"{folder} stores {name} twice; save the model again.")
            self.by_name[name] = tensor

    @property
    def names(self) -> set[str]:
        return set(self.by_name)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.by_name[name].shape

    def read(self, name: str) -> np.ndarray:
        """The tensor as float32, whichever float type it is stored in. It may be read-only."""
        return self.by_name[name].read()
