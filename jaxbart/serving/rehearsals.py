"""Compile ahead for a model whose task is not text to text, such as a classifier or Whisper."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxbart.config import SAMPLE_RATE, Head
from jaxbart.serving.programs import padded_lengths
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.base.passes import SHORT_ROWS
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.task import Task, run_all
from jaxbart.tasks.classify import Classifier
from jaxbart.tasks.embed import Embedder
from jaxbart.tasks.fill_mask import MaskFiller
from jaxbart.tasks.tag import Tagger
from jaxbart.tasks.transcribe import Transcriber

_SPARE_TOKENS = 12  # For special tokens, a number, and a question or a mask.
# Short texts are the ones that pile up into batches, so those are compiled for every batch size.
_SHORT_TEXT, _BATCH_SIZES = 128, (1, 2, 4, 8, 16)
# Each head's task, and how to make its input from a text.
_MAIN_TASKS: dict[Head, tuple[Callable[[Runtime], Task[Any, Any]], Callable[[str], Any]]] = {
    "masked-language": (MaskFiller, lambda text: text + "<mask>"),
    "classifier": (Classifier, str),
    "tokens": (Tagger, str),
    "span": (Answerer, lambda text: ("a", text)),
    "none": (partial(Embedder, long="truncate"), str),
}


def main_task_rehearsals(runtime: Runtime) -> Iterator[Callable[[], object]]:
    """Calls that run the model's main task on texts of each length."""
    if runtime.config.source_features:  # One window, and then a batch of them.
        tone = np.sin(np.arange(SAMPLE_RATE)) * np.hanning(SAMPLE_RATE)  # A steady one is skipped.
        yield from (partial(run_all, Transcriber(runtime), [tone] * count) for count in (1, 2))
    if runtime.config.head == "language":
        return
    kind, input_around = _MAIN_TASKS[runtime.config.head]
    task, tokenizer = kind(runtime), runtime.tokenizer
    word_size = len(tokenizer.text_ids("a a")) - len(tokenizer.text_ids("a"))
    for length in {*padded_lengths(runtime), *(x for x in SHORT_ROWS if x < runtime.window)}:
        words = "a " * max((length - _SPARE_TOKENS) // word_size, 1)  # Each text fills a row.
        for size in _BATCH_SIZES if SHORT_ROWS[-1] < length <= _SHORT_TEXT else [1]:
            # Numbered, since equal texts would run only once.
            yield partial(run_all, task, [input_around(f"{row} {words}") for row in range(size)])
