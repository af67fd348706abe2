"""Changes to a trained model before it is fine-tuned: fewer layers, and more tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbart.errors import JaxbartError
from jaxbart.hub.checkpoint import Checkpoint, require_tokenizer
from jaxbart.tokenize.tokenizer_files import add_tokens


def with_layers(model: Checkpoint, kept: Mapping[str, Sequence[int]]) -> Checkpoint:
    """The model with only the `kept` layers of those sides, in that order."""
    params: Any = dict(model.params)
    sizes: dict[str, Any] = {f"{side}_layers": len(numbers) for side, numbers in kept.items()}
    for side, numbers in kept.items():
        layers = params[side]["layers"] if side in params else []
        for number in numbers:
            if not 0 <= number < len(layers):
                raise JaxbartError(
                    f"keep_layers names layer {number} of the {side}, which has {len(layers)}; "
                    "number them from 0."
                )
        params[side] = params[side] | {"layers": [layers[number] for number in numbers]}
    config = replace(model.settings.config, **sizes)
    return replace(model, params=params, settings=replace(model.settings, config=config))


def with_tokens(model: Checkpoint, tokens: Sequence[str]) -> Checkpoint:
    """Each new token starts as the mean of the others, so it takes no probability from the best."""
    old = require_tokenizer(model.tokenizer)
    tokenizer, config = add_tokens(old, tokens), model.settings.config
    known, size = min(old.size, config.vocab_size), max(tokenizer.size, config.vocab_size)

    def grown(table: Any) -> np.ndarray:
        table = np.asarray(table)
        rows = np.concatenate([table, np.zeros((size - len(table), *table.shape[1:]), table.dtype)])
        rows[known : tokenizer.size] = table[:known].mean(0)  # T5 has spare rows, which these take.
        return rows

    params: Any = dict(model.params)
    for name in params.keys() & {"embedding", "output"}:
        params[name] = {key: grown(table) for key, table in params[name].items()}
    settings = replace(model.settings, config=replace(config, vocab_size=size))
    return replace(model, params=params, settings=settings, tokenizer=tokenizer)
