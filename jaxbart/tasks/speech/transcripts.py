"""What `Model.transcribe` returns, and that as subtitles. This imports no JAX."""

import html
import itertools
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from jaxbart.errors import require_choice

_LINE, _LINES_IN_A_CUE, _LONGEST_CUE_SECONDS = 42, 2, 7


@dataclass(frozen=True)
class Segment:
    """A stretch of speech, usually a sentence or a part of one.

    Attributes:
        start: in seconds. It is never before the end of the last segment.
        end: after `start`, and within the recording.
        text: what was said.

    Examples:
        >>> Segment(0.0, 1.5, "Hello.").end
        1.5
    """

    start: float
    end: float
    text: str


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """What was said in one recording.

    Attributes:
        text: all of it. It is empty for silence.
        language: the code of the language that was spoken. None if nothing was, and none was given.
        segments: in order. With `timestamps=False`, each spans a window of up to 30 seconds.
        duration: of the recording, in seconds.

    Examples:
        >>> Transcript(text="", language=None, segments=(), duration=2.0).subtitles("vtt")
        'WEBVTT\\n\\n'
    """

    text: str
    language: str | None
    segments: tuple[Segment, ...]
    duration: float

    def subtitles(self, format: str = "srt") -> str:
        """The text of a subtitle file. A long segment is divided, and its time by the characters.

        Args:
            format: "srt" or "vtt".
        """
        require_choice("format", format, ("srt", "vtt"))
        cues, is_vtt = (cue for x in self.segments for cue in _cues(x)), format == "vtt"
        blocks = ["WEBVTT"] if is_vtt else []
        for number, cue in enumerate(cues, 1):
            times = f"{_clock(cue.start)} --> {_clock(cue.end)}"
            if is_vtt:
                blocks.append(f"{times}\n{html.escape(cue.text, quote=False)}")
            else:  # SRT has no escapes, and its players read these as markup.
                text = cue.text.translate(str.maketrans("<>{}", "\u2039\u203a()"))
                blocks.append(f"{number}\n{times.replace('.', ',')}\n{text}")
        return "".join(block + "\n\n" for block in blocks)


def _cues(segment: Segment) -> Iterator[Segment]:
    """Each has two lines at most. A cue of few words is not shown for long."""
    text, seconds = " ".join(segment.text.split()), segment.end - segment.start
    count = max(len(text) / (_LINE * _LINES_IN_A_CUE), seconds / _LONGEST_CUE_SECONDS)
    longest_word = max(map(len, text.split()), default=0)
    # A little wider than an equal share, so that no word is left over alone.
    width = max(len(text) // (_LINES_IN_A_CUE * math.ceil(count)) + 6, longest_word)
    lines = textwrap.wrap(text, _LINE if count <= 1 else min(width, _LINE))
    texts = ["\n".join(some) for some in itertools.batched(lines, _LINES_IN_A_CUE)]
    ends = list(itertools.accumulate(map(len, texts), initial=0))
    times = [segment.start + seconds * end / max(ends[-1], 1) for end in ends]
    for own, (start, end) in zip(texts, itertools.pairwise(times), strict=True):
        yield Segment(start, min(end, start + _LONGEST_CUE_SECONDS), own)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
