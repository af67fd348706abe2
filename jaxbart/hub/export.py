"""Turn a model into one that `transformers` has a class for."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxbart.errors import JaxbartError
from jaxbart.functional.positions import sines_first
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.hub.families import FAMILIES, family_that_holds
from jaxbart.hub.family import NATIVE


def for_transformers(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings.config
    if config.position_embedding_type == "sinusoidal" and not (
        config.encoder_width or config.source_features
    ):
        checkpoint = _with_sines_first(checkpoint)
    if family_that_holds(checkpoint.settings.config) is NATIVE:
        raise JaxbartError(
            f"None of {', '.join(FAMILIES)} in `transformers` has this model's architecture and "
            "head. jaxbart loads it as it is; to export one, train from a checkpoint or from a "
            "preset with its own task, changing only sizes."
        )
    return checkpoint


def _with_sines_first(checkpoint: Checkpoint) -> Checkpoint:
    """The original Transformer is Marian with its features in another order."""
    config = checkpoint.settings.config
    order = sines_first(config.d_model)

    def reorder(key_path: Any, array: jax.Array) -> np.ndarray:
        path = jax.tree_util.keystr(key_path, simple=True, separator=".")
        writes_features = "_attention.output." in path or ".contract." in path
        if writes_features or "norm." in path:
            return np.asarray(array)[order]
        return np.asarray(array)[:, order] if array.ndim == 2 else np.asarray(array)

    config = replace(config, position_embedding_type="sinusoidal_halves")
    params = jax.tree.map_with_path(reorder, checkpoint.params)
    return replace(checkpoint, params=params, settings=replace(checkpoint.settings, config=config))
