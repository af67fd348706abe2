"""Rotary positions (Su et al. 2021), and the usual ways to stretch them over longer inputs."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxbart.config import RotaryScaling


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """The frequencies of `rotary_positions`. Static under `jax.jit`.

    Attributes:
        base: pair `i` of a head rotates by `base ** (-2 i / width)` radians per position.
        scaling: "linear" divides every frequency by `factor` (Chen et al. 2023). "llama3"
            (Grattafiori et al. 2024) and "yarn" (Peng et al. 2023) divide only the low ones.
            "dynamic" acts only beyond a model's maximum length, and so changes none here.
        factor: how many times longer the inputs are than `original_positions`.
        original_positions: the length that the model was first trained on.
        low_turns: a frequency with fewer full rotations than this over `original_positions` is
            divided by the whole `factor`. 0 selects the published value, 1.
        high_turns: a frequency with more rotations than this is not divided at all. 0 selects the
            published value: 4 for "llama3", and 32 for "yarn".
        magnitude: YaRN also multiplies queries and keys by this; 0 is 1 + ln(factor) / 10.

    Examples:
        >>> Rotary(base=100.0, scaling="linear", factor=2.0).frequencies(4)
        array([0.5 , 0.05], dtype=float32)
    """

    base: float = 10_000.0
    scaling: RotaryScaling = "none"
    factor: float = 1.0
    original_positions: int = 0
    low_turns: float = 0.0
    high_turns: float = 0.0
    magnitude: float = 0.0

    def frequencies(self, width: int) -> Float[np.ndarray, " pair"]:
        """The frequency of each pair of features, in radians per position.

        Args:
            width: the width of one head.
        """
        plain = self.base ** (-np.arange(0, width, 2) / width)
        divided = self._divided_share(plain, width)
        return (plain * (1 - divided + divided / self.factor)).astype(np.float32)

    @property
    def gain(self) -> float:
        """The factor that queries and keys are multiplied by: 1 for all but YaRN."""
        if self.scaling != "yarn":
            return 1.0
        return self.magnitude or 1 + math.log(max(self.factor, 1)) / 10

    def _divided_share(self, frequencies: np.ndarray, width: int) -> np.ndarray | float:
        turns = frequencies * self.original_positions / math.tau
        low = self.low_turns or 1
        if self.scaling == "llama3":
            return np.interp(turns, [low, self.high_turns or 4], [1, 0])
        if self.scaling == "yarn":

            def pair_that_turns(times: float) -> float:
                return width / 2 * math.log(turns[0] / times, self.base)

            # YaRN's ramp is linear in the pair's number, and begins and ends on whole pairs.
            first = max(math.floor(pair_that_turns(self.high_turns or 32)), 0)
            last = min(math.ceil(pair_that_turns(low)), width - 1)
            return np.clip((np.arange(len(turns)) - first) / (last - first or 1e-3), 0, 1)
        return float(self.scaling == "linear")


def rotary_positions(
    x: Float[Array, "*batch heads length width"],
    positions: Int[Array, "*#batch length"],
    rotary: Rotary | None = None,
) -> Float[Array, "*batch heads length width"]:
    """Rotate pairs of features by angles that grow with the position (RoPE, Su et al. 2021).

    Applied to queries and keys, it makes their dot product depend only on their distance. Feature
    `i` is paired with feature `i + width / 2`, as in the checkpoints of `transformers`.

    Args:
        x: queries or keys.
        positions: each token's position in its sequence.
        rotary: the frequencies; by default `Rotary()`.

    Examples:
        >>> x = jnp.array([[[1.0, 0.0], [1.0, 0.0]]])
        >>> print(np.array2string(rotary_positions(x, jnp.arange(2)), precision=2))
        [[[1.   0.  ]
          [0.54 0.84]]]
    """
    rotary = rotary or Rotary()
    frequencies = jnp.asarray(np.tile(rotary.frequencies(x.shape[-1]), 2))
    angles = positions[..., None, None] * frequencies
    cos, sin = rotary.gain * jnp.cos(angles), rotary.gain * jnp.sin(angles)
    by_token = x.swapaxes(-2, -3)  # As in memory. Otherwise XLA transposes each half on its own.
    first, second = jnp.split(by_token, 2, axis=-1)
    turned = by_token * cos + jnp.concatenate([-second, first], -1) * sin
    return turned.swapaxes(-2, -3).astype(x.dtype)
