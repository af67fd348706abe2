"""Storing a model whose layers a user replaced. Only their code can build it again."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxbart.errors import JaxbartError
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, write_checkpoint, write_folder
from jaxbart.hub.family import NATIVE
from jaxbart.hub.settings import read_settings
from jaxbart.storage import VERSION_KEY, check_version, require_unused
from jaxbart.tokenize.tokenizer_files import read_tokenizer

if TYPE_CHECKING:
    from jaxbart.nn.models import Transformer

MODULE_FILE = "module.safetensors"
FORMAT_VERSION = 1


def save_model(folder: Path, checkpoint: Checkpoint) -> None:
    """`write_checkpoint`, for `checkpoint.params` that may be a module."""
    weights: Any = checkpoint.params
    if isinstance(weights, Mapping):
        return write_checkpoint(folder, checkpoint)
    from jaxbart.nn.changes import has_stock_layers  # Late, since Flax is slow to import.

    if has_stock_layers(weights):
        return write_checkpoint(folder, replace(checkpoint, params=weights.params))
    require_unused(folder)
    tensors = {name: np.array(x.get_value(), order="C") for name, x in _variables(weights).items()}
    native = replace(checkpoint, settings=replace(checkpoint.settings, family=NATIVE))
    write_folder(folder, native, MODULE_FILE, tensors, {VERSION_KEY: str(FORMAT_VERSION)})


def holds_a_module(model: str | os.PathLike[str], subfolder: str | None = None) -> bool:
    return Path(model, subfolder or "", MODULE_FILE).expanduser().is_file()


def restore_module(
    module: "Transformer",
    model: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
) -> Checkpoint:
    """Put a stored model's weights into `module`, which must have a place for each and no more."""
    if holds_a_module(model, subfolder) and revision is None:
        folder = Path(model, subfolder or "").expanduser()
        settings, tokenizer = read_settings(folder), read_tokenizer(folder)
        tensors = _read_tensors(folder / MODULE_FILE)
    else:
        checkpoint = read_checkpoint(model, revision, subfolder=subfolder)
        settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
        tensors = {
            jax.tree_util.keystr(path, simple=True, separator="."): array
            for path, array in jax.tree.leaves_with_path(checkpoint.params)
        }
    variables = _variables(module)
    present = {name: jnp.asarray(x.get_value()) for name, x in variables.items()}
    for name in sorted(variables.keys() | tensors.keys()):
        wanted, found = (x[name].shape if name in x else "absent" for x in (present, tensors))
        if wanted != found:
            raise JaxbartError(
                f"{name} is {found} in {model}, and {wanted} in the module; build the module as it "
                "was when it was saved."
            )
    for name, variable in variables.items():
        variable.set_value(jnp.asarray(tensors[name], present[name].dtype))
    return Checkpoint(module, replace(settings, config=module.config), tokenizer)  # type: ignore[arg-type]


def _variables(module: Any) -> dict[str, Any]:
    """By dotted path. Random streams are not a part of what was learnt."""
    from flax import nnx

    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def _read_tensors(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "numpy") as file:
            version = int((file.metadata() or {}).get(VERSION_KEY, 1))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, ValueError) as error:
        raise JaxbartError(f"{path} is damaged ({error}); save it again.") from None
    check_version({VERSION_KEY: version}, FORMAT_VERSION, path)
    return tensors
