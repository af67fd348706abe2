"""Read a checkpoint's architecture and its default decoding options."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from jaxbart.config import Config
from jaxbart.decoding.defaults import SUPPORTED, UNSUPPORTED
from jaxbart.errors import JaxbartError, require

_ARCHITECTURES = ["BartForConditionalGeneration", "BartModel"]
_BART_TOKEN_IDS = {"decoder_start_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}


@dataclass(frozen=True)
class Settings:
    config: Config
    options: dict[str, Any]
    options_by_task: dict[str, dict[str, Any]]


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise JaxbartError(
            f"{path.parent} has no {path.name}; give a folder that `save_pretrained` wrote."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise JaxbartError(f"{path} is damaged ({error}); download or save it again.") from None
    if not isinstance(content, dict):
        raise JaxbartError(f"{path} must hold a JSON object; download or save it again.")
    return content


def read_settings(folder: Path) -> Settings:
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    stored = read_json_object(path)
    try:
        config = _config(stored)
        tasks = stored.get("task_specific_params") or {}
        are_objects = isinstance(tasks, dict) and all(isinstance(x, dict) for x in tasks.values())
        require(are_objects, "task_specific_params", tasks, "an object of objects")
    except JaxbartError as error:
        raise JaxbartError(f"{path}: {error}") from None
    if generation_path.exists():
        options = _options(read_json_object(generation_path))
    else:
        options = _BART_TOKEN_IDS | {"forced_eos_token_id": 2} | _options(stored)
    return Settings(config, options, {task: _options(given) for task, given in tasks.items()})


def _config(stored: dict[str, Any]) -> Config:
    kind, names = stored.get("model_type"), stored.get("architectures") or _ARCHITECTURES
    if kind != "bart" or not (isinstance(names, list) and names[0] in _ARCHITECTURES):
        raise JaxbartError(
            f"this is a {kind!r} model ({stored.get('architectures')}). jaxbart loads "
            f"{' and '.join(_ARCHITECTURES)}, such as facebook/bart-large-cnn."
        )
    tied = stored.get("tie_word_embeddings", True)
    require(tied is True, "tie_word_embeddings", tied, "true, since jaxbart keeps one embedding")
    names = {field.name for field in fields(Config)} - {"position_embedding_type"}
    return Config(**{name: stored[name] for name in names & stored.keys()})


def _options(stored: dict[str, Any]) -> dict[str, Any]:
    options = {name: stored[name] for name in (SUPPORTED | UNSUPPORTED.keys()) & stored.keys()}
    if stored.get("force_bos_token_to_be_generated") and options.get("forced_bos_token_id") is None:
        options["forced_bos_token_id"] = stored.get("bos_token_id", 0)
    return options
