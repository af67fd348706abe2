"""A whole checkpoint folder: weights, settings and tokenizer, read and written."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxbart.config import Precision
from jaxbart.errors import JaxbartError
from jaxbart.functional.params import Params
from jaxbart.hub.families import family_that_holds
from jaxbart.hub.locate import locate
from jaxbart.hub.settings import Settings, read_settings, write_settings
from jaxbart.hub.tensors import WEIGHTS_FILE
from jaxbart.hub.weights import load_params
from jaxbart.storage import require_unused, whole_or_absent
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.tokenize.tokenizer_files import read_tokenizer


@dataclass(frozen=True)
class Checkpoint:
    params: Params
    settings: Settings
    tokenizer: Tokenizer | None


def read_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    precision: Precision = "float32",
    *,
    subfolder: str | None = None,
    compact: bool = False,
) -> Checkpoint:
    folder = locate(model, revision, subfolder=subfolder)
    settings, tokenizer = read_settings(folder), read_tokenizer(folder)
    params = load_params(folder, settings.family, settings.config, precision, compact=compact)
    return Checkpoint(params, settings, tokenizer)


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise JaxbartError(
            "The checkpoint has no tokenizer; put its tokenizer.json beside its config.json."
        )
    return tokenizer


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Write float32 weights under the names of `transformers`, if it has a class for them."""
    require_unused(folder)
    config = checkpoint.settings.config
    family = family_that_holds(config, checkpoint.settings.family)
    layout = family.layout(config, prefixed=config.head != "none")
    tensors: dict[str, np.ndarray] = {}
    for stored, array in zip(*map(jax.tree.leaves, (layout, checkpoint.params)), strict=True):
        tensors |= stored.to_file(np.asarray(array, np.float32))
    with whole_or_absent(folder) as partial:
        partial.mkdir()
        write_settings(partial, replace(checkpoint.settings, family=family))
        try:
            save_file(tensors, partial / WEIGHTS_FILE, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        (partial / WEIGHTS_FILE).chmod((partial / "config.json").stat().st_mode)
        if checkpoint.tokenizer:
            checkpoint.tokenizer.save(partial)
