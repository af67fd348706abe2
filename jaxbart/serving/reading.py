"""Compile ahead for a model that only reads: a classifier, a tagger, an embedder and the like."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jaxbart.config import Head
from jaxbart.serving.programs import padded_lengths
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.classify import Classifier
from jaxbart.tasks.embed import Embedder
from jaxbart.tasks.fill_mask import MaskFiller
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.tag import Tagger
from jaxbart.tasks.task import Task, run_all

_SPARE_TOKENS = 10  # For special tokens, a question or a mask.
# Each head's task, and how to make its input from a text.
_READING: dict[Head, tuple[Callable[[Runtime], Task[Any, Any]], Callable[[str], Any]]] = {
    "masked-language": (MaskFiller, lambda text: text + "<mask>"),
    "classifier": (Classifier, str),
    "tokens": (Tagger, str),
    "span": (Answerer, lambda text: ("a", text)),
    "none": (partial(Embedder, long="truncate"), str),
}


def reading_rehearsals(runtime: Runtime) -> Iterator[Callable[[], object]]:
    """For a model that does not generate: calls that run its main task on a text of each length."""
    if runtime.config.head == "language":
        return
    kind, input_around = _READING[runtime.config.head]
    task, tokenizer = kind(runtime), runtime.tokenizer
    word_size = len(tokenizer.text_ids("a a")) - len(tokenizer.text_ids("a"))
    for length in padded_lengths(runtime):
        words = "a " * max((length - _SPARE_TOKENS) // word_size, 1)
        yield partial(run_all, task, [input_around(words)])
