"""A whole checkpoint folder: weights, settings and tokenizer, read and written."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxbart.config import Config, Precision
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.functional.params import Params
from jaxbart.hub.adapters import ADAPTER_CONFIG, Adapter
from jaxbart.hub.families import family_that_holds
from jaxbart.hub.family import NATIVE, Family
from jaxbart.hub.fitting import fit_config, name_tied_copies
from jaxbart.hub.locate import find_files
from jaxbart.hub.sentence_transformers import (
    MODULES_FILE,
    Pooler,
    read_embedding,
    transformer_folder,
)
from jaxbart.hub.settings import Settings, read_settings, write_settings
from jaxbart.hub.tensors import Tensors
from jaxbart.hub.weight_files import WEIGHTS_FILE, has_weights
from jaxbart.hub.weights import load_params
from jaxbart.storage import read_json_object, require_unused, whole_or_absent
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.tokenize.tokenizer_files import VOCABULARY_FILES, read_tokenizer


@dataclass(frozen=True)
class Checkpoint:
    params: Params
    settings: Settings
    tokenizer: Tokenizer | None


@dataclass(frozen=True)
class _Folders:
    """Where a checkpoint's parts are. An adapter takes from its base what it lacks itself."""

    own: Path
    base: Path
    adapter: Adapter | None
    unchecked: frozenset[Path]  # The base's files that are not cached, and may yet exist.

    def that_has(self, *names: str) -> Path:
        own = transformer_folder(self.own)
        return own if any((own / x).exists() for x in names) else transformer_folder(self.base)


def read_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    precision: Precision = "float32",
    *,
    subfolder: str | None = None,
    compact: bool = False,
) -> Checkpoint:
    """Read a model, or a LoRA adapter merged into the model that it names.

    Args:
        model, revision, subfolder: as for `locate`.
        precision, compact: as for `load_params`.
    """
    folders = _find(model, revision, subfolder, weights=True)
    settings = _settings(folders)
    family, config = settings.family, settings.config
    vocabulary, own = folders.that_has(*VOCABULARY_FILES), transformer_folder(folders.own)
    tokenizer = read_tokenizer(vocabulary, family.model_type, changes=own)
    with_modules = folders.own if (folders.own / MODULES_FILE).exists() else folders.base
    embedding = read_embedding(with_modules, config.d_model)
    if with_modules / MODULES_FILE in folders.unchecked:
        embedding = Pooler(fault=_unchecked(model, MODULES_FILE, "pooling"))
    defaults = folders.that_has("generation_config.json") / "generation_config.json"
    if config.head == "language" and defaults in folders.unchecked:
        warnings.warn(_unchecked(model, defaults.name, "decoding options"), stacklevel=1)

    tensors = _tensors(folders, family, config)
    config = fit_config(tensors, family, config)
    with blamed_on(str(path := folders.that_has("config.json") / "config.json")):
        family.check_head(read_json_object(path), config)
    params = load_params(tensors, family, config, precision, compact=compact)
    return Checkpoint(params, replace(settings, config=config, embedding=embedding), tokenizer)


def _unchecked(model: str | os.PathLike[str], file: str, decided: str) -> str:
    return (
        f"The cache has no {file} for {os.fspath(model)}, which would set its {decided}, and the "
        "Hub cannot be asked whether there is one; load it once with the Hub in reach."
    )


def read_config(
    model: str | os.PathLike[str], revision: str | None = None, *, subfolder: str | None = None
) -> Config:
    """The architecture alone, for which no model's weights are downloaded."""
    return _settings(_find(model, revision, subfolder, weights=False)).config


def _find(
    model: str | os.PathLike[str], revision: str | None, subfolder: str | None, *, weights: bool
) -> _Folders:
    folder, unchecked = find_files(model, revision, subfolder, weights)
    adapter = Adapter(folder) if (folder / ADAPTER_CONFIG).exists() else None
    if adapter is None or has_weights(folder):
        return _Folders(folder, folder, adapter, unchecked)
    with blamed_on(f"{os.fspath(model)} is an adapter, and needs its base model"):
        base, unchecked = find_files(*adapter.base, None, weights)
    return _Folders(folder, base, adapter, unchecked)


def _settings(folders: _Folders) -> Settings:
    folder = folders.that_has("config.json")
    defaults = folders.that_has("generation_config.json")
    return read_settings(folder, defaults_folder=defaults, adapter=folders.adapter)


def _tensors(folders: _Folders, family: Family, config: Config) -> Tensors:
    tensors = Tensors(transformer_folder(folders.base), family.prefix, rename=family is not NATIVE)
    name_tied_copies(tensors, family, config)
    if folders.adapter:
        base = read_settings(tensors.folder).config
        for name in family.stored_names(base) - family.stored_names(config):
            tensors.by_name.pop(name, None)  # The head that the adapter's own replaces.
        folders.adapter.merge_into(tensors, family, config)
    return tensors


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
    prefix = "" if config.head == "none" else family.prefix
    layout = family.layout(config, prefix)
    tensors: dict[str, np.ndarray] = {}
    for stored, array in zip(*map(jax.tree.leaves, (layout, checkpoint.params)), strict=True):
        stored.to_file(np.asarray(array, np.float32), tensors)
    for copy, original in family.untied_copies(config, prefix).items():
        tensors[copy] = tensors[original]
    exported = replace(checkpoint, settings=replace(checkpoint.settings, family=family))
    write_folder(folder, exported, WEIGHTS_FILE, tensors, {"format": "pt"})


def write_folder(
    folder: Path,
    checkpoint: Checkpoint,
    weights_file: str,
    tensors: dict[str, np.ndarray],
    metadata: dict[str, str],
) -> None:
    """The checkpoint's settings and tokenizer, with `tensors` as its weights; all or nothing."""
    with whole_or_absent(folder) as partial:
        partial.mkdir()
        write_settings(partial, checkpoint.settings)
        try:
            save_file(tensors, partial / weights_file, metadata=metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        (partial / weights_file).chmod((partial / "config.json").stat().st_mode)
        if checkpoint.tokenizer:
            checkpoint.tokenizer.save(partial)
