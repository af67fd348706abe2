"""Speech to text, for recordings of any length."""

import collections
import math
import statistics
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import jax
import numpy as np

from jaxbart.config import FRAME_STEP, SAMPLE_RATE, Config
from jaxbart.decoding.options import as_ids
from jaxbart.engine.requests import Request
from jaxbart.errors import JaxbartError, is_list_of, is_number, require
from jaxbart.files.audio import Audio, Sound
from jaxbart.functional.audio import log_mel
from jaxbart.tasks.base.arguments import TranscribeArguments, with_defaults
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.generating.results import Result
from jaxbart.tasks.generation import Generation
from jaxbart.tasks.speech.rules import LONGEST_OPENING, SpeechRules
from jaxbart.tasks.speech.transcripts import Segment, Transcript
from jaxbart.tasks.speech.vocabulary import SpeechVocabulary
from jaxbart.tasks.speech.windows import TICK, Window, windows

_BEAMS = 5
# A window that may have no speech is kept only if its tokens have this mean log-probability.
_NO_SPEECH_LIMIT, _SURE_LOG_PROB = 0.6, -0.7
_SURE_LANGUAGE = math.log(0.5)
# A loop is a text that compresses this well, and has more tokens than anyone speaks.
_LOOP_COMPRESSION, _MOST_TOKENS_IN_A_TICK, _PENALTIES_FOR_A_LOOP = 2.4, 0.2, (1.3, 2.0)
# Times are inexact, so only this many ticks of loud sound show that the model stopped too soon.
_FEWEST_TICKS_TO_GO_ON = 50
_LONG_SEGMENT_TICKS = 100  # One this long is invented, if nothing in it is lively.

_log_mel = jax.jit(log_mel, static_argnums=1)


def frames_of(config: Config, samples: np.ndarray) -> np.ndarray:
    """The spectrogram of a window. The model is always given one of its full length."""
    padded = np.pad(samples, (0, config.most_frames * FRAME_STEP - len(samples)))
    return np.asarray(_log_mel(padded, config.source_features))


@dataclass
class _Recording:
    language: str | None  # Once it is known.
    likely_language: str | None = None
    samples: int = 0
    segments: list[Segment] = field(default_factory=list)  # With any space before their texts.


class Transcriber:
    """Windows do not depend on one another, so they share batches, and none feeds a loop."""

    # Is told of each window that is done: the second of its recording at which it ends.
    on_progress: Callable[[float], object] | None = None

    def __init__(self, runtime: Runtime, **given: Unpack[TranscribeArguments]) -> None:
        self._runtime, self._settings = runtime, with_defaults(TranscribeArguments, given)
        self._tokens = SpeechVocabulary.of(runtime.settings, runtime.optional_tokenizer)
        self._language, self._translates = self._language_and_task()
        self._generation = Generation(runtime, drafts=False, **self._search())

    def prepare(self, input: Sound, name: str) -> Audio:
        return Audio.of(input, name)

    def run(self, items: Iterable[Audio]) -> Iterator[Transcript]:
        waiting = collections.deque[tuple[_Recording, Window | None]]()

        def requests() -> Iterator[Request]:
            for recording, window in (part for audio in items for part in self._parts(audio)):
                waiting.append((recording, window))
                yield from [self._request(window, recording.language)] if window else []

        def finished() -> Iterator[Transcript]:
            while waiting and waiting[0][1] is None:
                yield _finished(waiting.popleft()[0])

        for result in self._generation.decode(requests()):
            yield from finished()
            recording, window = waiting.popleft()
            assert window
            self._add(recording, window, result)
            if self.on_progress:
                self.on_progress((window.start + len(window.samples)) / SAMPLE_RATE)
            yield from finished()
        yield from finished()

    def _language_and_task(self) -> tuple[str | None, bool]:
        """As asked, or else as a checkpoint that was fine-tuned for one of them says."""
        stored, tokens = self._runtime.settings.speech, self._tokens
        pairs = stored.get("forced_decoder_ids") or []
        are_pairs = is_list_of(pairs, lambda x: isinstance(x, list) and len(x) == 2)
        require(are_pairs, "The checkpoint's forced_decoder_ids", pairs, "pairs of place and id")
        forced = dict(pairs)
        language = self._settings["language"]
        if language is None:
            language = stored.get("language") or tokens.language_of(forced.get(1))
        if (translates := self._settings["translate"]) is None:
            translates = stored.get("task") == "translate" or forced.get(2) == tokens.translate
        if translates and not tokens.languages:
            raise JaxbartError("This model knows only English; leave out translate.")
        if language is None and tokens.languages:
            return None, translates
        return tokens.code("en" if language is None else language), translates

    def _search(self) -> dict[str, Any]:
        beams, temperature = self._settings["num_beams"], self._settings["temperature"]
        require(
            is_number(temperature) and temperature >= 0, "temperature", temperature, "0 or more"
        )
        search: dict[str, Any] = {
            "num_beams": (1 if temperature else _BEAMS) if beams is None else beams
        }
        search |= {"do_sample": True, "temperature": temperature} if temperature else {}
        search |= {"early_stopping": True} if search["num_beams"] != 1 else {}
        # The rules ban control tokens themselves, once they have read their scores.
        banned = as_ids(self._runtime.settings.options.get("suppress_tokens"))
        return search | {
            "suppress_tokens": [id for id in banned if id < self._tokens.end],
            "max_new_tokens": self._runtime.config.max_position_embeddings // 2,
            "batch_size": self._settings["batch_size"],
            "seed": self._settings["seed"],
        }

    def _parts(self, audio: Audio) -> Iterator[tuple[_Recording, Window | None]]:
        """Each window of the recording, and then None."""
        recording, size = _Recording(self._language), self._runtime.config.most_frames * FRAME_STEP

        def counted(block: np.ndarray) -> np.ndarray:
            recording.samples += len(block)
            return block

        blocks, keeps_a_clip = map(counted, audio.blocks()), not self._settings["timestamps"]
        yield from ((recording, x) for x in windows(blocks, size, keeps_a_clip=keeps_a_clip))
        yield recording, None

    def _request(
        self,
        window: Window,
        language: str | None,
        no_speech_limit: float = _NO_SPEECH_LIMIT,
        **options: Any,
    ) -> Request:
        tokens, stored = self._tokens, self._runtime.settings.speech
        has_times, ids = self._settings["timestamps"], list(tokens.languages.values())
        opening = tokens.opening(language, translates=self._translates, timestamps=has_times)
        rules = SpeechRules(
            opening=np.array([*opening, *[0] * (LONGEST_OPENING - len(opening))], np.int32),
            opening_length=len(opening),
            has_times=has_times,
            not_first=np.array(as_ids(stored.get("begin_suppress_tokens")), np.int32),
            latest_first_time=stored.get("max_initial_timestamp_index") or 50,
            sound_until=int(window.loud_ticks[: -_FEWEST_TICKS_TO_GO_ON // 2].max(initial=0)),
            no_speech_limit=no_speech_limit,
            end=tokens.end,
            languages=range(ids[0], ids[-1] + 1) if ids else range(0),
            no_speech=tokens.no_speech,
            first_time=tokens.first_time,
        )
        frames = frames_of(self._runtime.config, window.samples)
        request = self._generation.request(frames, window.start // TICK)
        return replace(
            request, options=replace(request.options, logits_processor=[rules], **options)
        )

    def _add(self, recording: _Recording, window: Window, first: Result | None = None) -> None:
        if not (result := self._accepted(window, recording.language, first)):
            return
        heard = self._tokens.language_of(result.tokens[0])
        recording.likely_language = recording.likely_language or heard
        if result.log_probs[0] > _SURE_LANGUAGE:
            recording.language = recording.language or heard
        segments, ticks = self._segments(window, result.tokens)
        recording.segments += segments
        if ticks and (window.loud_ticks >= ticks).sum() > _FEWEST_TICKS_TO_GO_ON:
            self._add(recording, window.after(ticks))  # The model stopped before the sound did.

    def _accepted(
        self, window: Window, language: str | None, first: Result | None
    ) -> Result | None:
        """The `first` result, or a better one if that has a fault. None if there is no speech."""
        changes: dict[str, Any] = {}

        def again(**more: Any) -> Result:
            changes.update(more)
            [found] = self._generation.decode([self._request(window, language, **changes)])
            return found

        result = first or again()
        is_doubtful = result.tokens[0] == self._tokens.no_speech
        # It may have been under way before the recording's language was known.
        heard = self._tokens.language_of(result.tokens[0])
        if is_doubtful or (language and heard not in (None, language)):
            result = again(no_speech_limit=1.0)
        if is_doubtful and not self._is_sure(window, result):
            return None
        if result.finish_reason == "length" and not self._loops(window, result):
            result = again(max_new_tokens=self._runtime.config.max_position_embeddings - 1)
        for penalty in _PENALTIES_FOR_A_LOOP:
            result = again(repetition_penalty=penalty) if self._loops(window, result) else result
        return result if any(map(str.isalnum, self._text_of(result))) else None

    def _is_sure(self, window: Window, result: Result) -> bool:
        pairs = zip(result.tokens, result.log_probs, strict=True)
        of_text = [log_prob for token, log_prob in pairs if token < self._tokens.end]
        is_likely = statistics.fmean(of_text or [-math.inf]) > _SURE_LOG_PROB
        return is_likely and not self._loops(window, result)

    def _loops(self, window: Window, result: Result) -> bool:
        text = self._text_of(result).encode()
        is_long = len(result.tokens) > _MOST_TOKENS_IN_A_TICK * window.ticks + 10
        is_long |= result.finish_reason == "length"
        return is_long and len(text) > _LOOP_COMPRESSION * len(zlib.compress(text))

    def _segments(self, window: Window, tokens: list[int]) -> tuple[list[Segment], int]:
        """And the tick at which the last of them ends, or 0 if that has no time."""
        spans, start, ids = list[tuple[float, float, list[int]]](), 0, list[int]()
        for token in tokens:
            if token < self._tokens.end:
                ids.append(token)
            elif (tick := token - self._tokens.first_time) < 0:
                continue
            elif not ids:
                start = tick
            elif not self._text(ids).endswith("\ufffd"):  # A character may span a timestamp.
                spans.append((start, tick, ids))
                start, ids = tick, []
        reached = 0 if ids or not spans else int(spans[-1][1])
        spans += [(start, window.ticks, ids)] if ids else []

        def is_invented(start: float, end: float) -> bool:
            own = window.is_lively[int(start) : int(end)]
            return len(own) > _LONG_SEGMENT_TICKS and not own.any()

        def seconds(ticks: float) -> float:
            return (window.start + min(ticks * TICK, len(window.samples))) // 16 / 1000

        kept = (span for span in spans if not is_invented(*span[:2]))
        return [Segment(seconds(a), seconds(b), self._text(x)) for a, b, x in kept], reached

    def _text_of(self, result: Result) -> str:
        return self._text([id for id in result.tokens if id < self._tokens.end])

    def _text(self, ids: list[int]) -> str:
        return self._runtime.tokenizer.decode(ids)


def _finished(recording: _Recording) -> Transcript:
    """A segment that the model placed after its window's end joins the one before it."""
    segments: list[Segment] = []
    for segment in recording.segments:
        if segment.end > segment.start:
            segments.append(segment)
        elif segments:
            segments[-1] = replace(segments[-1], text=segments[-1].text + segment.text)
        elif segment.end > 0:
            segments.append(replace(segment, start=0.0))
    return Transcript(
        text="".join(segment.text for segment in segments).strip(),
        language=recording.language or recording.likely_language,
        segments=tuple(replace(x, text=x.text.strip()) for x in segments if x.text.strip()),
        duration=recording.samples / SAMPLE_RATE,
    )
