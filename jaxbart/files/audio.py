"""Any audio or video file, as one channel at 16 kHz, about a second at a time."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxbart.config import SAMPLE_RATE
from jaxbart.errors import JaxbartError, require, require_integer

# A file, samples at 16 kHz, or samples and their rate.
Sound = str | os.PathLike[str] | IO[bytes] | np.ndarray | tuple[np.ndarray, int]
_TELLING_BYTES = 2048
# Their files state a length that can be trusted. That of an MP3 is often a guess.
_STATE_THEIR_LENGTH = ("flac", "mov")


@dataclass(frozen=True)
class Audio:
    """Checked as far as its first samples. It can be read any number of times."""

    name: str
    sound: Any
    rate: int = 0  # Only for samples.

    @staticmethod
    def of(sound: Sound, name: str) -> "Audio":
        if isinstance(sound, str | os.PathLike):
            audio = Audio(os.fspath(sound), Path(sound).expanduser())
        elif hasattr(sound, "seek"):
            audio = Audio(name, sound)
        else:
            has_rate = isinstance(sound, tuple) and len(sound) == 2
            samples, rate = sound if has_rate else (sound, SAMPLE_RATE)
            require_integer(f"The rate of {name}", rate, 1000, 768_000)
            audio = Audio(name, _checked_samples(samples, name), rate)
        with closing(audio.blocks()) as blocks:  # type: ignore[type-var]
            next(blocks)
        return audio

    def blocks(self) -> Iterator[np.ndarray]:
        if self.rate == SAMPLE_RATE:
            yield from np.split(self.sound, range(self.rate, len(self.sound), self.rate))
            return
        if not find_spec("av"):
            raise JaxbartError("Audio needs PyAV; install the extra, as pip install '.[audio]'.")
        import av

        try:
            frames = self._frames_of_samples() if self.rate else self._frames_of_file()
            is_empty = True
            for frame in _resampled(frames):
                is_empty = False
                yield self._one_channel(frame.to_ndarray())
        except av.FFmpegError as error:
            raise JaxbartError(
                f"{self.name} is damaged, or is no audio or video file ({error.strerror}); fetch "
                "or convert it again."
            ) from None
        except OSError as error:
            raise JaxbartError(f"Cannot read {self.name} ({error.strerror}); check it.") from None
        if is_empty:
            raise JaxbartError(f"{self.name} has no sound in it; give a file that has.")

    def _frames_of_samples(self) -> Iterator[Any]:
        import av

        for start in range(0, len(self.sound), self.rate):
            second = np.ascontiguousarray(self.sound[None, start : start + self.rate])
            frame = av.AudioFrame.from_ndarray(second, "fltp", "mono")
            frame.sample_rate = self.rate
            yield frame

    def _frames_of_file(self) -> Iterator[Any]:
        import av

        with self._opened() as file:
            self._refuse_text(file)
            # FFmpeg gets only the open file, and may open nothing else, whatever that names.
            with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
                if (stream := container.streams.best("audio")) is None:
                    return
                seconds = 0.0
                for frame in container.decode(stream):
                    assert isinstance(frame, av.AudioFrame)
                    seconds += frame.samples / frame.sample_rate
                    yield frame
                stated = float((stream.duration or 0) * (stream.time_base or 0))
                if (
                    container.format.name.startswith(_STATE_THEIR_LENGTH)
                    and seconds < 0.9 * stated - 1
                ):
                    raise JaxbartError(
                        f"{self.name} is damaged: it ends after {seconds:.0f} of its "
                        f"{stated:.0f} seconds; fetch it again."
                    )

    def _opened(self) -> AbstractContextManager[IO[bytes]]:
        return self.sound.open("rb") if isinstance(self.sound, Path) else nullcontext(self.sound)

    def _refuse_text(self, file: IO[bytes]) -> None:
        file.seek(0)
        beginning = file.read(_TELLING_BYTES).decode(errors="replace")
        file.seek(0)
        if "".join(beginning.removeprefix("\ufeff").split()).isprintable():
            kind = "is text, such as a playlist, and not sound" if beginning else "is empty"
            raise JaxbartError(f"{self.name} {kind}; give the audio or video file itself.")

    def _one_channel(self, channels: np.ndarray) -> np.ndarray:
        """The mean, with any channel negated that would cancel the loudest."""
        if not np.isfinite(channels).all():
            raise JaxbartError(f"{self.name} has samples that are not finite; convert it again.")
        power = (channels**2).sum(1)
        is_inverse = (channels * channels[power.argmax()]).sum(1) < -0.5 * power.max()
        return np.where(is_inverse[:, None], -channels, channels).mean(0)


def beside(data_file: str, recording: str) -> str:
    """The path of a recording that a row names, which is relative to that row's file."""
    data = Path(data_file)
    return str((data if data.is_dir() else data.parent) / Path(recording).expanduser())


def _resampled(frames: Iterable[Any]) -> Iterator[Any]:
    """A file's rate and channels may change on the way, as when recordings were joined."""
    import av

    for _, alike in itertools.groupby(frames, lambda x: (x.format.name, x.layout.name, x.rate)):
        resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in alike:
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _checked_samples(given: Any, name: str) -> np.ndarray:
    expected = "a path, or an array of one channel's samples"
    require(hasattr(given, "__array__"), name, given, f"{expected}, each in a list of inputs")
    samples = np.asarray(given)
    is_fit = (
        samples.ndim == 1 and samples.size > 0 and samples.dtype.name.startswith(("float", "int16"))
    )
    require(
        is_fit, name, f"{samples.dtype}{list(samples.shape)}", f"{expected}, as floats or int16"
    )
    if samples.dtype == np.int16:
        return samples / np.float32(2**15)
    if not -100 <= samples.min() <= samples.max() <= 100:
        raise JaxbartError(f"The samples of {name} are far from -1 to 1, or NaN; scale them.")
    return samples.astype(np.float32, copy=False)
