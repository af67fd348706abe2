"""From the samples of a sound to the frames that a speech model reads."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxbart.config import FRAME_STEP, SAMPLE_RATE
from jaxbart.errors import JaxbartError

FRAME_LENGTH = 400  # 25 ms.


def log_mel(samples: Float[Array, "*batch sample"], bins: int = 80) -> Float[Array, "*batch _ _"]:
    """A log-mel spectrogram `[..., frames, bins]`, with a frame every 10 ms (Radford et al. 2022).

    Args:
        samples: one channel at 16 kHz, from -1 to 1. Whisper expects 30 s, padded with zeros.
        bins: the number of frequency bands.

    Examples:
        >>> log_mel(jnp.zeros(16_000)).shape
        (100, 80)
    """
    *batch, count = samples.shape
    if count < FRAME_LENGTH:
        raise JaxbartError(f"There are {count} samples; give at least {FRAME_LENGTH}.")
    padded = jnp.pad(samples, [(0, 0)] * len(batch) + [(FRAME_LENGTH // 2,) * 2], mode="reflect")
    starts = jnp.arange(count // FRAME_STEP)[:, None] * FRAME_STEP
    frames = padded[..., starts + jnp.arange(FRAME_LENGTH)] * jnp.hanning(FRAME_LENGTH + 1)[:-1]
    power = abs(jnp.fft.rfft(frames)) ** 2
    bands = jnp.matmul(power, _mel_filters(bins), precision=lax.Precision.HIGHEST)
    level = jnp.log10(bands.clip(min=1e-10))
    level = jnp.maximum(level, level.max((-2, -1), keepdims=True) - 8)  # A range of 80 dB.
    return (level + 4) / 4


def _mel_filters(bins: int) -> Float[np.ndarray, "frequency bin"]:
    """Triangles of equal area, on a scale that is linear up to 1 kHz (Slaney 1998)."""
    mels_in_octave = 27 / np.log2(6.4)
    mels = np.linspace(0, 15 + mels_in_octave * np.log2(SAMPLE_RATE / 2000), bins + 2)
    corners = 1000 * np.where(mels < 15, mels / 15, 2 ** ((mels - 15) / mels_in_octave))
    frequencies = np.fft.rfftfreq(FRAME_LENGTH, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(frequencies, three, [0, 2 / (three[2] - three[0]), 0])
        for three in np.lib.stride_tricks.sliding_window_view(corners, 3)
    ]
    return np.stack(triangles, 1, dtype=np.float32)
