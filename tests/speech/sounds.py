"""Made-up sounds, and files of them."""

import functools

import av
import numpy as np

import jaxbart
from tests.support import FIXTURES

RATE, WHISPER = 16_000, FIXTURES / "tiny-whisper"  # Its windows are 2 s long.


@functools.cache
def whisper():
    return jaxbart.load(WHISPER)


def warble(seconds, rate=RATE):
    """A tone that rises and falls three times a second, as syllables do."""
    times = np.arange(round(seconds * rate)) / rate
    return np.float32(np.sin(2000 * times) * np.sin(9 * times) ** 2 / 2)


def write_sound(path, *channels, rate=RATE, codec="pcm_s16le", has_picture=False, **options):
    with av.open(path, "w", options=options) as file:
        layout = ("mono", "stereo")[len(channels) > 1]
        picture = has_picture and file.add_stream("mpeg4", 25, width=16, height=16)
        sound = channels and file.add_stream(codec, rate, layout=layout)
        if picture:
            file.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode()])
        if sound:
            frame = av.AudioFrame.from_ndarray(np.stack(channels), "fltp", layout)
            frame.sample_rate = rate
            file.mux([*sound.encode(frame), *sound.encode()])
    return path
