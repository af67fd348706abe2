"""Write low-rank updates alone, as the adapter folder that PEFT loads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save

from jaxbart.errors import JaxbartError
from jaxbart.hub.adapters import ADAPTER_CONFIG
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.hub.family import NATIVE
from jaxbart.hub.weight_files import ADAPTER_FILES
from jaxbart.storage import whole_or_absent, write_json

# For a weight's path, the pairs (up, down) whose products are added to it.
Updates = Mapping[str, Sequence[tuple[np.ndarray, np.ndarray]]]


def write_adapter(
    folder: Path, model: Checkpoint, updates: Updates, base: str, revision: str | None
) -> None:
    """`model` gives the names, the tokenizer and the decoding defaults; `base` is where it is."""
    config, family = model.settings.config, model.settings.family
    if family is NATIVE:
        raise JaxbartError("PEFT needs a model that `transformers` has; leave out --adapter.")
    layout = family.layout(config, "" if config.head == "none" else family.prefix)
    paths = jax.tree.leaves_with_path(layout)
    places = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in paths}
    # One of our weights may be several of theirs, or half of one.
    by_module = defaultdict[str, list[tuple[np.ndarray, np.ndarray]]](list)
    for path, pairs in updates.items():
        for up, down in pairs:
            parts: dict[str, np.ndarray] = {}
            replace(places[path], shape=up.shape, is_transposed=False).to_file(up, parts)
            for name, rows in parts.items():
                by_module[name.removesuffix(".weight")].append((rows, down))

    rank = max(sum(len(down) for _, down in pairs) for pairs in by_module.values())
    tensors = {}
    for module, pairs in by_module.items():
        up, down = np.hstack([x for x, _ in pairs]), np.vstack([x for _, x in pairs])
        name, spare = f"base_model.model.{module}", (0, rank - len(down))
        tensors[f"{name}.lora_A.weight"] = np.pad(down, (spare, (0, 0)))
        tensors[f"{name}.lora_B.weight"] = np.pad(up, ((0, 0), spare))
    tensors = jax.tree.map(np.ascontiguousarray, tensors)  # safetensors ignores strides.
    task = "SEQ_2_SEQ_LM" if config.has_encoder else "CAUSAL_LM"
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task if config.head == "language" else None,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,  # The updates are scaled already.
        "target_modules": sorted(by_module),
        "fan_in_fan_out": family.transposed,
    }
    with whole_or_absent(folder) as partial:
        partial.mkdir()
        write_json(partial / ADAPTER_CONFIG, settings)
        (partial / ADAPTER_FILES[0]).write_bytes(save(tensors, {"format": "pt"}))
        if config.head == "language":
            write_json(partial / "generation_config.json", model.settings.generation_config)
        if model.tokenizer:
            model.tokenizer.save(partial)
