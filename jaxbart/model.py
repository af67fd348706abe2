"""A loaded checkpoint: text in; text, labels or numbers out. docs/api.md lists the settings."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxbart.analysis.trace import Trace, trace
from jaxbart.config import Config, Precision
from jaxbart.decoding import Options
from jaxbart.engine.step import precision_of
from jaxbart.errors import JaxbartError, require_choice
from jaxbart.functional.params import Params
from jaxbart.hub.checkpoint import write_checkpoint
from jaxbart.tasks.answer import Answer, Answerer
from jaxbart.tasks.classify import Classification, Classifier
from jaxbart.tasks.embed import Embedder
from jaxbart.tasks.fill_mask import Filling, MaskFiller
from jaxbart.tasks.generation import Generation, Streaming, options_for
from jaxbart.tasks.results import Result
from jaxbart.tasks.runtime import SUMMARIES, Runtime
from jaxbart.tasks.score import Likelihood, Scorer
from jaxbart.tasks.sources import CUT_OR_REFUSE, Long, Source, prompt_ids, source_parts
from jaxbart.tasks.task import configured, prepared, run_all

Pair = tuple[str, str]


def load(
    model: str | os.PathLike[str], *, precision: Precision = "float32", revision: str | None = None
) -> "Model":
    """Load a checkpoint from the Hugging Face Hub, by name, or from a folder.

    Args:
        model: such as "facebook/bart-large-cnn". The Hub's cache and offline mode apply.
        precision: "float32" gives the answers of `transformers`; "bfloat16" and "int8" are smaller
            and faster.
        revision: a branch, tag or commit on the Hub.
    """
    return Model(Runtime.load(model, precision, revision))


class Model:
    """Weights, tokenizer and default options. Get one from `jaxbart.load`.

    A task gives one result for each input, in order, and checks all inputs before any runs.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def config(self) -> Config:
        return self._runtime.config

    @property
    def params(self) -> Params:
        """The weights, for the pure functions of `jaxbart.functional` and `jaxbart.training`."""
        return self._runtime.params

    @property
    def module(self) -> Any:
        """The Flax module. Changes to its weights show in every task, and in `save`."""
        return self._runtime.module

    def tokenize(self, text: Source, *, long: Long = "error", name: str = "The text") -> list[int]:
        """A source's ids, checked against the model. Messages call the source `name`."""
        require_choice("long", long, CUT_OR_REFUSE)
        if self.config.has_encoder:
            return source_parts(self._runtime, text, name, long)[0]
        return prompt_ids(self._runtime, text, name, long, self._runtime.window)

    def options(self, *, task: str | None = None, **options: Any) -> Options:
        """The checkpoint's defaults, then its `task_specific_params[task]`, then `options`."""
        return options_for(self._runtime, task, options)

    def generate(self, texts: str | Iterable[Source], **options: Any) -> list[Result]:
        """Decode from each text or list of ids. A model without an encoder continues it.

        Args:
            batch_size: how many inputs each device decodes at once.
            long: for an input longer than the model's window. "error" refuses it, "truncate" cuts
                it and warns, and "chunk" reads it in parts and merges their results.
            seed: makes sampling repeatable.
            drafts: check tokens copied from the source several at a time. Affects only speed,
                and by default is on where it helps.
            options: also a `task`, and the decoding options of docs/decoding.md.
        """
        return run_all(Generation(self._runtime, **options), texts)

    def summarize(self, texts: str | Iterable[Source], **options: Any) -> list[Result]:
        """`generate`, with the checkpoint's settings for summaries, and `long="chunk"`."""
        return self.generate(texts, **{"task": SUMMARIES, "long": "chunk", **options})

    def iter_generate(self, texts: str | Iterable[Source], **options: Any) -> Iterator[Result]:
        """`generate`, giving results as they become ready and reading only a few batches ahead."""
        generation = Generation(self._runtime, **options)
        return generation.run(prepared(generation, texts))

    def stream(self, text: Source, **options: Any) -> Iterator[str]:
        """Pieces of one greedy or sampled text as they are generated."""
        generation = Streaming(self._runtime, **options)
        return generation.stream(generation.prepare(text, "The text"))

    def fill_mask(self, texts: str | Iterable[str], **settings: Any) -> list[Filling]:
        """The `top_k` candidates for each `<mask>`: tokens from an encoder, and spans from BART."""
        return run_all(configured(MaskFiller, self._runtime, settings), texts)

    def classify(self, texts: str | Iterable[str | Pair], **settings: Any) -> list[Classification]:
        """Label each text or pair. With `labels`, an entailment model chooses among those."""
        return run_all(configured(Classifier, self._runtime, settings), texts)

    def answer(self, pairs: Iterable[Pair], **settings: Any) -> list[Answer]:
        """For each (question, context), the span that answers it. Contexts may be long."""
        return run_all(configured(Answerer, self._runtime, settings), pairs, "pairs")

    def embed(self, texts: str | Iterable[str], **settings: Any) -> Float[np.ndarray, "text model"]:
        """A vector for each text, by `pooling` its final hidden states."""
        vectors = run_all(configured(Embedder, self._runtime, settings), texts)
        return np.array(vectors, np.float32).reshape(-1, self.config.d_model)

    def score(self, texts: str | Iterable[str | Pair], **settings: Any) -> list[Likelihood]:
        """The log-likelihood of each text, or of the target in each (source, target)."""
        return run_all(configured(Scorer, self._runtime, settings), texts)

    def trace(
        self, text: str, target: str | None = None, *, candidates: int = 5, **options: Any
    ) -> Trace:
        """Attention, hidden states and each step's best tokens. A missing target is generated."""
        return trace(self._runtime, text, target, candidates, options)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder for `load`, and for `transformers` if it has the architecture."""
        if precision_of(self.params) != "float32":
            raise JaxbartError("Only float32 weights are saved; load the model in float32.")
        write_checkpoint(Path(folder), self._runtime.checkpoint)
