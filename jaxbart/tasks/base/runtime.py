"""A checkpoint that is ready to run: what every task is built on."""

import copy
import os
from dataclasses import replace
from typing import Any, get_args

import jax

from jaxbart.allocator import release_after_compiling, release_freed_memory
from jaxbart.backends.cpu import has_kernels
from jaxbart.config import Head, Precision, Sharding
from jaxbart.engine.scheduler import Engine
from jaxbart.engine.storage_types import in_precision, widened
from jaxbart.engine.weights import Replica, WeightStore, loading_for
from jaxbart.errors import JaxbartError, require, require_choice
from jaxbart.host import require_unforked
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, read_config, require_tokenizer
from jaxbart.hub.modules import holds_a_module, restore_module
from jaxbart.layers.transformer import as_model
from jaxbart.tokenize.tokenizer import Tokenizer

SUMMARIES = "summarization"
_EXAMPLES: dict[Head, str] = {
    "language": "facebook/bart-large-cnn or openai-community/gpt2",
    "masked-language": "FacebookAI/roberta-base",
    "classifier": "facebook/bart-large-mnli, or train one with --task classify",
    "tokens": "dslim/bert-base-NER",
    "span": "distilbert/distilbert-base-cased-distilled-squad, or train one with --task span",
}
_TASKS: dict[Head, str] = {
    "language": "generate, score and embed",
    "masked-language": "fill-mask and embed",
    "classifier": "classify and embed",
    "tokens": "tag and embed",
    "span": "answer and embed",
    "none": "embed",
}


class Runtime:
    def __init__(
        self, checkpoint: Checkpoint, sharding: Sharding = "data", tensor_devices: int | None = None
    ) -> None:
        self.settings, self.config = checkpoint.settings, checkpoint.settings.config
        self.optional_tokenizer = checkpoint.tokenizer
        # An input's maximum length. Servers lower it.
        self.window = self.config.first_stack.max_positions
        self.weights = WeightStore(
            as_model(checkpoint.params, self.config), sharding, tensor_devices
        )
        self.engine = Engine(self.weights)

    @staticmethod
    def load(
        model: str | os.PathLike[str],
        precision: Precision,
        revision: str | None,
        subfolder: str | None = None,
        sharding: Sharding = "data",
        module: Any = None,
        tensor_devices: int | None = None,
    ) -> "Runtime":
        require_unforked()
        require_choice("precision", precision, get_args(Precision))
        if module is not None:
            from jaxbart.nn.models import check_model  # Late, since Flax is slow to import.

            if not hasattr(module, "config") and callable(module):
                module = module(read_config(model, revision, subfolder=subfolder))
            check_model(module)
            require(module.precision != "int8", "The module", "int8", "built in floats")
            found = restore_module(module, model, revision, subfolder)
            weights: Any = module if precision == "float32" else in_precision(module, precision)
            return Runtime(replace(found, params=weights), sharding, tensor_devices)
        if holds_a_module(model, subfolder):
            raise JaxbartError(
                f"{model} has layers of your own, which only your code can build; name it with "
                "--module FILE.py:FUNCTION, or with jaxbart.load(folder, module=module)."
            )
        # Only the CPU kernels read float16 weights faster than float32.
        compact = jax.default_backend() == "cpu" and has_kernels()
        with loading_for(sharding):
            found = read_checkpoint(
                model, revision, precision, subfolder=subfolder, compact=compact
            )
        release_freed_memory()
        release_after_compiling()
        return Runtime(found, sharding, tensor_devices)

    @property
    def tokenizer(self) -> Tokenizer:
        return require_tokenizer(self.optional_tokenizer)

    @property
    def output_tokenizer(self) -> Tokenizer:
        """Without an encoder, an output continues its prompt."""
        return self.tokenizer if self.config.has_encoder else self.tokenizer.continuing()

    @property
    def params(self) -> Any:
        """A dictionary, or a copy of the module if any of its layers was replaced."""
        model = self.weights.current()
        return widened(model).params if model.has_stock_layers else widened(self.weights.module)

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.params, self.settings, self.optional_tokenizer)

    def replicas(self, count: int | None = None) -> list[Replica]:
        """One for each of the first `count` local devices."""
        return self.weights.replicas(count)

    def with_tokenizer(self, tokenizer: Tokenizer) -> "Runtime":
        """The same weights and engine."""
        other = copy.copy(self)
        other.optional_tokenizer = tokenizer
        return other

    def with_special_tokens(self) -> "Runtime":
        return self.with_tokenizer(self.tokenizer.with_special_tokens())

    def task_settings(self, task: str | None) -> dict[str, Any]:
        by_task = self.settings.options_by_task
        if task is not None:
            require_choice("task", task, sorted({SUMMARIES, *by_task}))
        return by_task.get(task or "", {})

    def source_prefix(self, task: str | None) -> str:
        return str(self.task_settings(task).get("prefix", ""))

    def require_head(self, task: str, *heads: Head) -> None:
        """Refuse a task whose head the checkpoint lacks, so that none runs on untrained weights."""
        if self.config.head not in heads:
            raise JaxbartError(
                f"This checkpoint has no trained head for {task}; it can "
                f"{_TASKS[self.config.head]}. Use a model such as {_EXAMPLES[heads[0]]}."
            )
