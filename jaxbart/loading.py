"""`jaxbart.load`, which asks the Hub for a model's newest commit while JAX is imported."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxbart.collector import collector_paused
from jaxbart.config import PROMPT_CACHE_MB, Config, Precision, Sharding
from jaxbart.hub.revisions import asking_ahead

if TYPE_CHECKING:
    from jaxbart.model import Model
    from jaxbart.nn.models import Transformer


def load(
    model: str | os.PathLike[str],
    *,
    precision: Precision = "float32",
    revision: str | None = None,
    subfolder: str | None = None,
    sharding: Sharding = "data",
    tensor_devices: int | None = None,
    module: "Transformer | Callable[[Config], Transformer] | None" = None,
    prompt_cache_mb: int = PROMPT_CACHE_MB,
) -> "Model":
    """Load a checkpoint from the Hugging Face Hub, by name, or from a folder.

    Args:
        model: a folder, or a name such as "facebook/bart-large-cnn". The Hub's cache and offline
            mode apply.
        precision: "float32" gives the answers of `transformers`; "bfloat16" and "int8" are smaller
            and faster.
        revision: a branch, tag or commit on the Hub.
        subfolder: where in the repository or folder the checkpoint is.
        sharding: with several devices, "data" gives each a copy of the model and some of the
            inputs; "tensor" divides the model among them, for one too large for a device.
        tensor_devices: with "tensor", how many devices share each copy; by default all.
        module: a module with your own layers, built as it was when it was saved, into which the
            weights are loaded. It may also be a function that builds the module from the
            checkpoint's `Config`. In a reduced precision, the model runs a rounded copy of it.
        prompt_cache_mb: the most memory for a decoder's
            [recent prompts](../chat.md#a-conversation-is-read-once). With 0, none is kept.

    Examples:
        >>> load("google-t5/t5-small").config.d_model
        512
    """
    with collector_paused(objects_last=True), asking_ahead(model, revision, subfolder):
        from jaxbart.model import Model
        from jaxbart.tasks.base.runtime import Runtime

        runtime = Runtime.load(
            model, precision, revision, subfolder, sharding, module, tensor_devices
        )
        runtime.weights.prompts.limit_to(prompt_cache_mb)
        return Model(runtime)
