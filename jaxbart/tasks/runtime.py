"""A checkpoint that is ready to run: what every task is built on."""

import os
from dataclasses import dataclass
from typing import Any, get_args

import jax

from jaxbart.backends import fastest_backend, reads_float16
from jaxbart.config import Config, Head, Precision
from jaxbart.engine.step import precision_of
from jaxbart.errors import JaxbartError, require_choice
from jaxbart.functional.backend import Backend
from jaxbart.functional.linear import widen
from jaxbart.functional.params import Params
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, require_tokenizer
from jaxbart.tokenize.tokenizer import Tokenizer

SUMMARIES = "summarization"
_EXAMPLES: dict[Head, str] = {
    "language": "facebook/bart-large-cnn or openai-community/gpt2",
    "masked-language": "FacebookAI/roberta-base",
    "classifier": "facebook/bart-large-mnli, or train one with --task classify",
    "span": "distilbert/distilbert-base-cased-distilled-squad, or train one with --task span",
}
_TASKS: dict[Head, str] = {
    "language": "generate, score and embed",
    "masked-language": "fill-mask and embed",
    "classifier": "classify and embed",
    "span": "answer and embed",
    "none": "embed",
}


@dataclass(frozen=True)
class Replica:
    """A model on one device."""

    params: Params
    config: Config
    backend: Backend
    device: jax.Device


class Runtime:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.settings, self.config = checkpoint.settings, checkpoint.settings.config
        self._tokenizer = checkpoint.tokenizer
        # As loaded, perhaps in 16 bits; then the Flax module, once someone has asked for it.
        self._weights: Any = checkpoint.params
        self._copies: dict[jax.Device, Params] = {}

    @staticmethod
    def load(
        model: str | os.PathLike[str], precision: Precision, revision: str | None
    ) -> "Runtime":
        require_choice("precision", precision, get_args(Precision))
        compact = reads_float16(jax.default_backend())
        return Runtime(read_checkpoint(model, revision, precision, compact=compact))

    @property
    def tokenizer(self) -> Tokenizer:
        return require_tokenizer(self._tokenizer)

    @property
    def window(self) -> int:
        return self.config.max_position_embeddings

    @property
    def params(self) -> Params:
        return jax.tree.map(widen, self._stored)

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.params, self.settings, self._tokenizer)

    @property
    def module(self) -> Any:
        if isinstance(self._weights, dict):
            from jaxbart.nn.models import shape_for  # Late, since Flax is slow to import.

            # The first use may be inside a caller's jit, whose tracers must not be kept.
            with jax.core.eval_context():
                self._weights = shape_for(self.config).from_params(self.config, self.params)
            self._copies = {}
        return self._weights

    def replicas(self, count: int | None = None) -> list[Replica]:
        """One for each of the first `count` local devices."""
        params, devices = self._stored, jax.local_devices()[:count]
        backend = fastest_backend(devices[0].platform, self.config, precision_of(params))
        copies = self._copies if params is self._weights else {}  # A module's weights can change.
        for device in set(devices) - copies.keys():
            copies[device] = jax.device_put(params, device)
        return [Replica(copies[device], self.config, backend, device) for device in devices]

    def task_settings(self, task: str | None) -> dict[str, Any]:
        by_task = self.settings.options_by_task
        if task is not None:
            require_choice("task", task, sorted({SUMMARIES, *by_task}))
        return by_task.get(task or "", {})

    def source_prefix(self, task: str | None) -> str:
        return str(self.task_settings(task).get("prefix", ""))

    def require_head(self, task: str, *heads: Head) -> None:
        """No task ever runs on a head that was not trained."""
        if self.config.head not in heads:
            raise JaxbartError(
                f"This checkpoint has no trained head for {task}; it can "
                f"{_TASKS[self.config.head]}. Use a model such as {_EXAMPLES[heads[0]]}."
            )

    @property
    def _stored(self) -> Params:
        weights = self._weights
        return weights if isinstance(weights, dict) else weights.params  # type: ignore[return-value]
