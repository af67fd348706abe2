"""Does each kind of exported model give the same ids and logits in transformers, for pairs too?

python -m experiments.exports [PEERS_PYTHON [NAME ...]]

The models are tiny and random: each family with each of its heads, and each preset with a
vocabulary learnt from scratch. PEFT also loads an adapter for each family.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxbart
from benchmarks import peers
from benchmarks.articles import EXAMPLE
from benchmarks.peers import ROOT
from benchmarks.report import report
from jaxbart.config import Config, Head
from jaxbart.functional.params import parameter_shapes
from jaxbart.hub.adapter_export import write_adapter
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, require_tokenizer, write_checkpoint
from jaxbart.hub.export import for_transformers
from jaxbart.hub.families import family_that_holds
from jaxbart.hub.settings import Settings
from jaxbart.training.data import vocabulary

FAMILY_FIXTURES = (
    *("bart", "mbart", "marian", "pegasus", "m2m100", "nllb", "t5", "flan-t5", "mt5"),
    *("bert", "roberta", "xlm-roberta-tokens", "mpnet", "distilbert", "gpt2"),
    *("llama", "qwen3", "modernbert", "t5gemma", "umt5"),
)
PRESETS = ("transformer-tiny", "bart-base", "t5-small", "bert-base", "gpt2")
INPUTS = [["The mill opens in April."], ["When does it open?", "In April, at 9."]]
TOLERANCE = 1e-4


def starting_points() -> Iterator[tuple[str, Checkpoint]]:
    for name in FAMILY_FIXTURES:
        yield name, read_checkpoint(ROOT / "tests" / "fixtures" / "families" / name)
    for name in PRESETS:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sides = Config.preset(name).sides
        sided = {f"{side}_{key}": size for side in sides for key, size in sizes.items()}
        config = Config.preset(name, d_model=16, vocab_size=150, **sided)
        tokenizer = vocabulary.learn_tokenizer([EXAMPLE.read_text()], config, 0)
        options = {
            "decoder_start_token_id": vocabulary.START,
            "eos_token_id": vocabulary.END,
            "pad_token_id": vocabulary.PAD,
        }
        settings = Settings(replace(config, vocab_size=tokenizer.size), options=options)
        yield f"{name} from scratch", Checkpoint({}, settings, tokenizer)


def with_head(start: Checkpoint, head: Head) -> Checkpoint:
    labels = ("a", "b", "c") if head in ("classifier", "tokens") else ()
    config = replace(start.settings.config, head=head, labels=labels)
    if head == "none" and config.has_encoder:
        config = replace(config, decoder_layers=0)
    random = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: random.normal(0, 0.3, leaf.shape).astype(np.float32), parameter_shapes(config)
    )
    return replace(start, params=params, settings=replace(start.settings, config=config))


def with_adapter(model: Checkpoint, base: Path, folder: Path) -> Checkpoint:
    """The model with a random update to each layer's matrices, which is written to `folder`."""
    random, updates = np.random.default_rng(1), {}

    def updated(path: Any, weight: np.ndarray) -> np.ndarray:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not (".layers." in name and name.endswith(".weight") and weight.ndim == 2):
            return weight
        up, down = (random.normal(0, 0.3, (x, 2)).astype(np.float32) for x in weight.shape)
        updates[name] = [(up, down.T)]
        return weight + up @ down.T

    merged = replace(model, params=jax.tree.map_with_path(updated, model.params))
    write_adapter(folder, model, updates, str(base), None)
    return merged


def answers(folder: Path) -> list[dict[str, Any]]:
    """What the model computes before it is exported."""
    checkpoint, module = read_checkpoint(folder), jaxbart.load(folder).module
    tokenizer, found = require_tokenizer(checkpoint.tokenizer), []
    for texts in INPUTS:
        example = checkpoint.settings.example_of(tokenizer.wrap(*map(tokenizer.text_ids, texts)))
        ids = [np.array([example[side]]) for side in ("source", "target") if side in example]
        types = {"type_ids": np.array([example["types"]])} if "types" in example else {}
        logits = jax.jit(lambda module, ids, types: module(*ids, **types))(module, ids, types)
        found.append({"ids": ids[0][0].tolist(), "last_ids": ids[-1].tolist(), "logits": logits})
    return found


def main() -> None:
    python = sys.argv[1] if sys.argv[1:] else peers.interpreter()
    jax.config.update("jax_disable_most_optimizations", True)
    ours, requests = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for start_name, start in starting_points():
            if sys.argv[2:] and start_name not in sys.argv[2:]:
                continue
            family = family_that_holds(start.settings.config, start.settings.family)
            heads: list[Head] = list(dict.fromkeys(family.architectures.values())) or ["language"]
            for head in heads:
                name, model = f"{start_name}, {head}", with_head(start, head)
                if start_name == "gpt2 from scratch" and head == "classifier":
                    continue  # The preset's classifier has a hidden layer, which GPT-2's lacks.
                own, exported = Path(scratch, name, "own"), Path(scratch, name, "exported")
                write_checkpoint(own, model)
                write_checkpoint(exported, for_transformers(model))
                ours[name] = answers(own)
                last_ids = [found["last_ids"] for found in ours[name]]
                requests[name] = {"folder": str(exported), "inputs": INPUTS, "last_ids": last_ids}
                if head == heads[0] and start_name in FAMILY_FIXTURES:
                    adapter, merged = own.with_name("adapter"), own.with_name("merged")
                    write_checkpoint(merged, with_adapter(model, exported, adapter))
                    ours[f"{name}, adapter"] = answers(merged)
                    requests[f"{name}, adapter"] = requests[name] | {"adapter": str(adapter)}
        command = [str(python), "-m", "experiments.exports_peer"]
        output = subprocess.check_output(command, input=json.dumps(requests), text=True, cwd=ROOT)
    table: dict[str, dict[str, Any]] = {"same ids": {}, "largest difference": {}, "agrees": {}}
    for name, theirs in json.loads(output).items():
        pairs = list(zip(ours[name], theirs, strict=True))
        same = table["same ids"][name] = all(a["ids"] == b["ids"] for a, b in pairs)
        gaps = [abs(a["logits"] - np.array(b["logits"])).max() for a, b in pairs if same]
        table["largest difference"][name] = f"{max(gaps):.1e}" if same else None
        table["agrees"][name] = same and bool(max(gaps) < TOLERANCE)
    report("exports", {"models": len(ours)}, table)
    sys.exit(not all(table["agrees"].values()))


if __name__ == "__main__":
    main()
