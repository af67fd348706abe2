"""Cut a recording at its pauses, so that its windows can be decoded side by side."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxbart.config import SAMPLE_RATE

TICK = SAMPLE_RATE // 50  # Samples in the 20 ms that a timestamp counts.
_SILENCE = 1e-4**2  # A mean square of -80 dB. Quiet recordings of speech go down to -67.
_STEADY = 1.6  # Within a second, the power of a hiss or a hum changes by less than this factor.
_SYLLABLE_TICKS, _PAUSE_TICKS, _SECOND_TICKS = 5, 15, 50


@dataclass(frozen=True, eq=False)
class Window:
    start: int  # In samples, from the recording's beginning.
    samples: np.ndarray

    @property
    def ticks(self) -> float:
        return len(self.samples) / TICK

    def after(self, ticks: int) -> "Window":
        return Window(self.start + ticks * TICK, self.samples[ticks * TICK :])

    @cached_property
    def power(self) -> np.ndarray:
        """The variance within each tick, so that a constant offset is no sound."""
        padded = np.pad(self.samples, (0, -len(self.samples) % TICK), "edge")
        return padded.reshape(-1, TICK).var(1)

    @cached_property
    def is_lively(self) -> np.ndarray:
        """For each tick, whether the sound around it rises and falls, as all speech does."""
        power = _around(_around(self.power, _SYLLABLE_TICKS).mean(1), _SECOND_TICKS)
        return power.max(1) > np.maximum(_STEADY * power.min(1), _SILENCE)

    @cached_property
    def loud_ticks(self) -> np.ndarray:
        """Those within 15 dB of the window's loudest tenth, as speech is and its pauses are not."""
        power = self.power
        return np.flatnonzero(self.is_lively & (power > np.quantile(power, 0.9) / 30))


def windows(blocks: Iterable[np.ndarray], size: int, *, keeps_a_clip: bool) -> Iterator[Window]:
    """Of at most `size` samples. With `keeps_a_clip`, a recording that fits one is not trimmed."""
    blocks, rest = iter(blocks), Window(0, np.zeros(0, np.float32))
    while len((rest := _filled(rest, blocks, size)).samples):
        power, is_last = rest.power, len(rest.samples) <= size
        silent = int(np.append(rest.is_lively, True).argmax())
        is_kept_whole = keeps_a_clip and is_last and rest.start == 0
        if silent == len(power):
            rest = Window(rest.start + len(rest.samples), rest.samples[:0])
        elif silent > _SECOND_TICKS // 2 and not is_kept_whole:
            rest = rest.after(silent)
        else:
            end = len(power) if is_last else _quietest_late_tick(power[: size // TICK])
            yield Window(rest.start, rest.samples[: end * TICK])
            rest = rest.after(end)


def _around(values: np.ndarray, count: int) -> np.ndarray:
    """For each value, a row of its neighbours."""
    padded = np.pad(values, (count // 2, (count - 1) // 2), "reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, count)


def _filled(rest: Window, blocks: Iterator[np.ndarray], size: int) -> Window:
    """With more than `size` samples, if the recording has so many left."""
    parts = [rest.samples]
    while sum(map(len, parts)) <= size and (block := next(blocks, None)) is not None:
        parts.append(block)
    return Window(rest.start, np.concatenate(parts))


def _quietest_late_tick(power: np.ndarray) -> int:
    """The middle of the best pause in the last quarter. Of equal ones it takes the last."""
    late = power[len(power) * 3 // 4 :][::-1]
    pause = min(_PAUSE_TICKS, len(late))
    return len(power) - int(np.convolve(late, np.ones(pause), "valid").argmin()) - pause // 2
