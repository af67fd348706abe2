"""Learning to write down clips of speech."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxbart.config import FRAME_STEP, SAMPLE_RATE
from jaxbart.engine.examples import Example, of_frames, teacher_forced
from jaxbart.errors import JaxbartError
from jaxbart.files.audio import Audio, beside
from jaxbart.files.records import Record
from jaxbart.files.rows import Field, find_key
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.speech.vocabulary import SpeechVocabulary
from jaxbart.tasks.speech.windows import TICK
from jaxbart.tasks.transcribe import Transcriber, frames_of
from jaxbart.training.objectives.base import BOTH_SIDES, Objective
from jaxbart.training.recipe import Recipe


class Transcribe(Objective):
    """Half of the examples have times, or the model would forget them."""

    shapes, names = (BOTH_SIDES,), ("audio", None, "text")

    @classmethod
    def fields(cls, recipe: Recipe) -> list[Field]:
        audio, text = super().fields(recipe)
        return [audio, audio._replace(is_whole_row=True), text]

    @classmethod
    def records(cls, recipe: Recipe, paths: Sequence[str]) -> Iterator[Record]:
        """Their values are the recording's path, its language and its text."""
        for path in paths:
            for record in super().records(recipe, [path]):
                audio, row, text = record.values
                language = recipe.source_language or row.get(find_key(row, "language") or "")
                yield record._replace(values=[beside(path, audio), language or None, text])

    @classmethod
    def texts(cls, recipe: Recipe, records: Iterable[Record]) -> Iterator[str]:
        raise JaxbartError(
            "transcribe fine-tunes a --model, such as openai/whisper-base; give one."
        )

    @cached_property
    def vocabulary(self) -> SpeechVocabulary:
        return SpeechVocabulary.of(self.settings, self.tokenizer)

    def examples_of(self, *values: Any) -> Iterator[Example]:
        (path, language, text), tokens = values, self.vocabulary
        if tokens.languages and language is None:
            raise JaxbartError("it has no language; add that column, or give --source-language.")
        opening = tokens.opening(tokens.code(language or "en"), translates=False, timestamps=True)
        samples, ids = self._clip(path), self.tokenizer.text_ids(" " + text.strip())
        if samples is None or self.skips(len(opening) + len(ids) + 3):
            return
        timed = [tokens.first_time, *ids[: self.limit - len(opening) - 3]]
        labels = [*opening, *timed, tokens.first_time + len(samples) // TICK, tokens.end]
        source = of_frames(self.config, frames_of(self.config, samples))
        # The frames of the padding are all alike, so only the first few are stored.
        source["frames"] = source["frames"][: len(samples) // FRAME_STEP + 3]
        yield teacher_forced([], labels, self.settings.start_token) | source

    def drawn(self, stored: Any, rng: np.random.Generator) -> Any:
        spare = self.config.most_frames - len(stored["frames"])
        frames = {"frames": np.pad(stored["frames"], ((0, spare), (0, 0)), "edge")}
        if rng.random() < 0.5:
            return stored | frames
        tokens, labels = self.vocabulary, stored["labels"].copy()
        labels[labels.tolist().index(tokens.first_time)] = tokens.no_timestamps
        labels = labels[labels < tokens.first_time].tolist()
        return teacher_forced(stored["source"], labels, self.settings.start_token) | frames

    def longest_output(self, stored: int) -> int:
        return stored - 1

    def outputs(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
        for language, alike in itertools.groupby(records, lambda record: record.values[1]):
            task, some = Transcriber(runtime, language=language, num_beams=1), list(alike)
            transcripts = task.run(task.prepare(x.text, x.place) for x in some)
            yield from zip(some, (x.text for x in transcripts), strict=True)

    def _clip(self, path: str) -> np.ndarray | None:
        """It is never cut, since its text could not be cut to match."""
        most = self.config.most_frames * FRAME_STEP
        blocks = itertools.islice(Audio.of(path, path).blocks(), most // SAMPLE_RATE + 2)
        if len(samples := np.concatenate(list(blocks))) <= most:
            return samples
        if self.recipe.long != "skip":
            raise JaxbartError(
                f"{path} is longer than {most / SAMPLE_RATE:g} seconds; divide it and its text, or "
                "use --long skip."
            )
        self._too_long += 1
        return None
