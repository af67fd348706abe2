"""Quantise weights with error feedback, as in GPTQ, where their input has outlier features.

Such a feature magnifies the rounding error of its column, and rotating does not change that. The
scale of the norm before a linear layer shows which features they are, so no sample text is needed.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbart.config import Config
from jaxbart.functional.int8 import ROTATION_BLOCK, hadamard
from jaxbart.hub.family import Stored

_LARGE = 4  # As a multiple of the root mean square of a norm's scales.
_FIRST_LINEARS = {
    "self_attention": ("query_key_value",),
    "cross_attention": ("query",),
    "feed_forward": ("expand", "gate"),
}


def norms_before(layout: Any, config: Config) -> Iterator[tuple[Stored, Stored]]:
    """Each weight that reads a norm's output, with that norm's scale."""
    latest = None
    for side in config.sides:
        stack, source_norm = layout[side], latest
        latest = stack.get("embedding_norm")
        for layer in stack["layers"]:
            for name in filter(layer.__contains__, _FIRST_LINEARS):
                sublayer, own = layer[name], layer.get(f"{name}_norm")
                before = own if own and config.norm_placement != "post" else latest
                for linear in _FIRST_LINEARS[name]:
                    if before and linear in sublayer:
                        yield sublayer[linear]["weight"], before["scale"]
                if source_norm and name == "cross_attention":
                    yield sublayer["key_value"]["weight"], source_norm["scale"]
                latest = own
        latest = stack.get("final_norm", latest)
    latest = layout.get("head", {}).get("norm", latest)
    if latest and config.scores_tokens:
        yield layout.get("output", layout["embedding"])["weight"], latest["scale"]


def round_again(
    weight: np.ndarray, norm_scale: np.ndarray, values: np.ndarray, scale: np.ndarray
) -> None:
    """Requantise the blocks that have an outlier input. `values` is the rotated, int8 `weight`."""
    size = math.gcd(len(norm_scale), ROTATION_BLOCK)
    power = np.square(norm_scale, dtype=np.float64)
    for start in range(0, len(power), size):
        block = slice(start, start + size)
        if power[block].max() > _LARGE**2 * power.mean():
            rotation = hadamard(size)
            # No feature counts for less than the mean, since a scale is only a hint of its size.
            covariance = rotation * np.maximum(power[block] / power.mean(), 1) @ rotation
            exact = rotation @ weight[:, block].T / scale.T
            values[:, block] = _round_in_turn(exact, covariance).T


def _round_in_turn(columns: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Each column compensates for the errors of earlier ones, as in GPTQ (Frantar et al. 2023)."""
    factor = np.linalg.cholesky(np.linalg.inv(covariance)).astype(np.float32)
    rounded, errors = np.empty_like(columns), np.empty_like(columns)
    for index, column in enumerate(columns):
        wanted = column - factor[index, :index] @ errors[:index]
        rounded[index] = wanted.round().clip(-127, 127)
        errors[index] = (wanted - rounded[index]) / factor[index, index]
    return rounded
