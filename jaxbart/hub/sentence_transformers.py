"""How a sentence-transformers folder turns a text into one vector."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxbart.errors import JaxbartError, blamed_on, require, require_choice, require_integer
from jaxbart.hub.weight_files import MODEL_FILES, stored_tensors
from jaxbart.storage import read_json_object

MODULES_FILE = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TEXT_SETTINGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
SENTENCE_FILES = (MODULES_FILE, _MODEL_SETTINGS, *_TEXT_SETTINGS)

# Ours -> its name in `pooling_mode`, and the flag of older files. They are joined in this order.
POOLINGS = {
    "first": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "root_mean": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
# The keys of the Transformer module's settings that must have these values, if they are there.
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_EMBEDDER_KEYS = {
    "transformer_task": "feature-extraction",
    "modality_config": _PLAIN_TEXT,
    "module_output_name": "token_embeddings",
}
_FOLLOWED_KEYS = {"max_seq_length", "do_lower_case", "unpad_inputs", "backend", *_EMBEDDER_KEYS}
# What it may pass on to `transformers`, under either name. All but the length change no result.
_LOADING = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache"}
_PASSED_ON = {
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), _LOADING),
    **dict.fromkeys(
        ("tokenizer_args", "processor_kwargs"), _LOADING | {"model_max_length", "padding_side"}
    ),
}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Tanh": np.tanh,
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: np.ndarray
    bias: np.ndarray
    activation: str

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return _ACTIVATIONS[self.activation](self.weight @ vector + self.bias)


@dataclass(frozen=True, kw_only=True)
class Pooler:
    """The defaults of `embed`, in the order in which they apply.

    Attributes:
        prompt: goes before each text.
        lower_case: whether texts are put in lower case.
        max_length: the most tokens that the model was trained to read.
        poolings: keys of `POOLINGS`, whose vectors are joined.
        pools_prompt: whether pooling includes the prompt's tokens.
        dense: layers after pooling.
        normalize: whether the vector is scaled to length 1.
        max_width: how many of the vector's numbers are kept.
        fault: why these cannot be followed. Only `embed` raises it; other tasks do not need them.
        files: what `save` writes.
    """

    prompt: str = ""
    lower_case: bool = False
    max_length: int | None = None
    poolings: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    max_width: int | None = None
    fault: str | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def width(self, d_model: int) -> int:
        width = len(self.dense[-1].bias) if self.dense else d_model * len(self.poolings)
        return min(width, self.max_width or width)

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def module_folders(folder: Path) -> list[str]:
    """The name of each module's folder, such as 1_Pooling. An empty name is `folder` itself."""
    return [module["path"] for module in _modules(folder)]


def transformer_folder(folder: Path) -> Path:
    """Where config.json is. Early versions kept it in the first module's folder."""
    return folder / next(iter(module_folders(folder)), "")


def read_embedding(folder: Path, d_model: int) -> Pooler | None:
    """None unless modules follow the Transformer. A cross-encoder has none."""
    if len(modules := _modules(folder)) < 2:
        _text_settings(folder, is_embedder=False)
        return None
    try:
        embedding = _read_modules(folder, modules[1:], d_model)
        if not re.fullmatch(r"sentence_transformers\..*\.(Transformer|BERT)", modules[0]["type"]):
            raise JaxbartError(
                f"{folder / MODULES_FILE} begins with {modules[0]['type']}, and jaxbart follows "
                "only the Transformer module."
            )
        embedding = _with_text_settings(embedding, transformer_folder(folder))
        embedding = _with_model_settings(embedding, folder / _MODEL_SETTINGS)
    except JaxbartError as error:
        embedding = Pooler(fault=str(error))
    paths = {name: transformer_folder(folder) / name for name in _TEXT_SETTINGS}
    paths[_MODEL_SETTINGS] = folder / _MODEL_SETTINGS
    for module in filter(lambda module: module["path"], modules[1:]):
        names = (f"{module['path']}/{name}" for name in ("config.json", *MODEL_FILES))
        paths |= {name: folder / name for name in names}
    files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    files[MODULES_FILE] = json.dumps([modules[0] | {"path": ""}, *modules[1:]], indent=2).encode()
    return replace(embedding, files=files)


def _modules(folder: Path) -> list[dict[str, Any]]:
    if not (path := folder / MODULES_FILE).exists():
        return []
    try:
        modules = list(json.loads(path.read_bytes()))
        for module in modules:
            inside = Path(module["path"]).name == module["path"] != ".."
            require(inside, "path", module["path"], "a folder beside this file")
            require(isinstance(module["type"], str), "type", module["type"], "a class's name")
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise JaxbartError(f"{path} is damaged ({error}); download or save it again.") from None
    return modules


def _read_modules(folder: Path, modules: list[dict[str, Any]], d_model: int) -> Pooler:
    embedding, allowed = Pooler(), ["Pooling"]
    for module in modules:
        kind, place = module["type"].rpartition(".")[2], folder / module["path"]
        if kind not in allowed or not module["type"].startswith("sentence_transformers."):
            raise JaxbartError(
                f"{folder / MODULES_FILE} has {module['type']}, and jaxbart follows only Pooling, "
                "then Dense, then Normalize."
            )
        if kind == "Normalize":
            embedding, allowed = replace(embedding, normalize=True), []
            continue
        stored, allowed = read_json_object(place / "config.json"), ["Dense", "Normalize"]
        with blamed_on(str(place)):
            if kind == "Pooling":
                embedding = _pooling(stored)
            else:
                dense = _dense(place, stored, embedding.width(d_model))
                embedding = replace(embedding, dense=(*embedding.dense, dense))
    return embedding


def _pooling(stored: Mapping[str, Any]) -> Pooler:
    ours = {theirs: name for name, (theirs, _) in POOLINGS.items()}
    flagged = [theirs for theirs, flag in POOLINGS.values() if stored.get(flag)]
    modes = stored.get("pooling_mode") or flagged or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    for mode in modes:
        require_choice("pooling_mode", mode, ours)
    poolings = tuple(ours[mode] for mode in modes)
    return Pooler(poolings=poolings, pools_prompt=bool(stored.get("include_prompt", True)))


def _dense(folder: Path, stored: Mapping[str, Any], inputs: int) -> Dense:
    names = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
    for key, value in (names | {"use_residual": False}).items():
        require(stored.get(key) in (value, None), key, stored.get(key), repr(value))
    activation = str(stored.get("activation_function", "Tanh")).rpartition(".")[2]
    require_choice("activation_function", activation, _ACTIVATIONS)
    outputs, tensors = stored.get("out_features", 0), dict(stored_tensors(folder))
    expected = {"linear.weight": (outputs, inputs)}
    expected_bias = {"linear.bias": (outputs,)} if stored.get("bias", True) else {}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    require(
        shapes == expected | expected_bias, "its tensors", shapes, str(expected | expected_bias)
    )
    weight = tensors["linear.weight"].read()
    bias = tensors["linear.bias"].read() if expected_bias else np.zeros(len(weight), np.float32)
    return Dense(weight, bias, activation)


def _text_settings(folder: Path, *, is_embedder: bool) -> tuple[Path, dict[str, Any]]:
    """The Transformer module's file and its settings, if all of them can be followed."""
    path = next((folder / name for name in _TEXT_SETTINGS if (folder / name).exists()), folder)
    stored = _optional(path)
    with blamed_on(str(path)):
        for key, value in stored.items():
            if key in _PASSED_ON and isinstance(value, dict):
                for inner in value.keys() - _PASSED_ON[key]:
                    require(False, f"{key}.{inner}", value[inner], "absent")
            else:
                require(key in _FOLLOWED_KEYS or not value, key, value, "absent")
        if "message" in str(stored.get("modality_config")):
            raise JaxbartError(
                'modality_config has "message", so texts go through the chat template, which '
                "jaxbart does not do for this task; apply it to your texts, and remove that entry."
            )
        for key, plain in _EMBEDDER_KEYS.items() if is_embedder else ():
            require(stored.get(key) in (plain, None), key, stored.get(key), repr(plain))
    return path, stored


def _with_text_settings(embedding: Pooler, folder: Path) -> Pooler:
    path, stored = _text_settings(folder, is_embedder=True)
    passed_on = stored.get("processor_kwargs") or stored.get("tokenizer_args") or {}
    length = passed_on.get("model_max_length") or stored.get("max_seq_length")
    # Recent versions keep the length with the tokenizer, where a huge number means none.
    length = length or _optional(folder / "tokenizer_config.json").get("model_max_length")
    if isinstance(length, int | float) and length >= 2**31:
        length = None
    if length is not None:
        require_integer(f"{path}: max_seq_length", length, 3)
    return replace(embedding, max_length=length, lower_case=bool(stored.get("do_lower_case")))


def _with_model_settings(embedding: Pooler, path: Path) -> Pooler:
    stored, prompt = _optional(path), ""
    with blamed_on(str(path)):
        if (name := stored.get("default_prompt_name")) is not None:
            prompts = stored.get("prompts")
            require_choice(
                "default_prompt_name", name, prompts if isinstance(prompts, dict) else ()
            )
            prompt = str(stored["prompts"][name] or "")
        if (width := stored.get("truncate_dim")) is not None:
            require_integer("truncate_dim", width, 1)
    return replace(embedding, prompt=prompt, max_width=width)


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
