"""Storing a model whose layers a user replaced. Only their code can build it again."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxbart.config import Config
from jaxbart.errors import JaxbartError
from jaxbart.functional.params import parameter_shapes
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, write_checkpoint, write_folder
from jaxbart.hub.family import NATIVE
from jaxbart.hub.sentence_transformers import read_embedding
from jaxbart.hub.settings import read_settings
from jaxbart.storage import VERSION_KEY, check_version, first_difference, require_unused
from jaxbart.tokenize.tokenizer_files import read_tokenizer

if TYPE_CHECKING:
    from jaxbart.nn.models import Transformer

MODULE_FILE = "module.safetensors"
FORMAT_VERSION = 1
_LAYERS_KEY = "layers"  # The description of the module, which a file need not have.


def save_model(folder: Path, checkpoint: Checkpoint) -> None:
    """`write_checkpoint`, for `checkpoint.params` that may be a module."""
    weights: Any = checkpoint.params
    if isinstance(weights, Mapping):
        return write_checkpoint(folder, checkpoint)
    if weights.has_stock_layers:
        return write_checkpoint(folder, replace(checkpoint, params=weights.params))
    from jaxbart.nn.description import describe  # Late, since Flax is slow to import.

    require_unused(folder)
    tensors = {name: np.array(x.get_value(), order="C") for name, x in _variables(weights).items()}
    native = replace(checkpoint, settings=replace(checkpoint.settings, family=NATIVE))
    metadata = {VERSION_KEY: str(FORMAT_VERSION), _LAYERS_KEY: json.dumps(describe(weights))}
    write_folder(folder, native, MODULE_FILE, tensors, metadata)


def holds_a_module(model: str | os.PathLike[str], subfolder: str | None = None) -> bool:
    return Path(model, subfolder or "", MODULE_FILE).expanduser().is_file()


def restore_module(
    module: "Transformer",
    model: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
) -> Checkpoint:
    """Put a stored model's weights into `module`, which must be built as that model was."""
    if holds_a_module(model, subfolder) and revision is None:
        folder = Path(model, subfolder or "").expanduser()
        settings, tokenizer = read_settings(folder), read_tokenizer(folder)
        settings = replace(settings, embedding=read_embedding(folder, module.config.d_model))
        tensors, layers = _read_file(folder / MODULE_FILE)
    else:
        checkpoint = read_checkpoint(model, revision, subfolder=subfolder)
        settings, tokenizer, layers = checkpoint.settings, checkpoint.tokenizer, None
        tensors = {
            jax.tree_util.keystr(path, simple=True, separator="."): array
            for path, array in jax.tree.leaves_with_path(checkpoint.params)
        }
    _check_settings(module, model, settings.config, layers)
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


def _check_settings(
    module: "Transformer", name: object, config: Config, saved: dict[str, str] | None
) -> None:
    """Weights of the right shapes still give wrong answers under other heads or activations."""
    from jaxbart.nn.description import NOT_IN_WEIGHTS, describe
    from jaxbart.nn.models import module_class

    ignored, given = {*NOT_IN_WEIGHTS}, describe(module)
    if saved is None:  # Our own layers stand in, and a class of the user's may replace any.
        saved = describe(module_class(config).from_params(config, parameter_shapes(config)))
        ignored.add("class")

    def is_ignored(path: str) -> bool:  # A later release may add settings.
        return path not in saved or path not in given or path.rpartition(".")[2] in ignored

    if found := first_difference(saved, given, is_ignored):
        raise JaxbartError(
            f"{found[0]} is {found[1]} in {name}, and {found[2]} in the module; build the module "
            "as it was when it was saved."
        )


def _variables(module: Any) -> dict[str, Any]:
    """By dotted path. Random streams are not a part of what was learnt."""
    from flax import nnx

    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, str] | None]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = int(metadata.get(VERSION_KEY, 1))
            layers = json.loads(metadata.get(_LAYERS_KEY, "null"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, ValueError) as error:
        raise JaxbartError(f"{path} is damaged ({error}); save it again.") from None
    check_version({VERSION_KEY: version}, FORMAT_VERSION, path)
    return tensors, layers
