"""How fast a run goes: tokens per second, its share of the device's arithmetic, and a profile."""

import functools
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxbart.analysis.costs import estimate_costs
from jaxbart.config import Config
from jaxbart.layers.basic import Linear
from jaxbart.layers.context import Context
from jaxbart.training.run.history import Metrics

_PROFILED_STEPS = 3


class Speedometer:
    """Times steps that overlap with the host's work, without making the devices wait."""

    def __init__(self, flops_per_token: float, precision: str) -> None:
        peak = matmul_flops_per_second(precision) * jax.device_count()
        self._most_tokens_per_second = peak / flops_per_token
        self._times: dict[int, tuple[float, float | None]] = {}  # Each step's start and end.
        self._last_end = 0.0

    def note_launch(self, step: Metrics, began: float) -> None:
        is_done = step["loss"].is_ready()  # A CPU may run the step before the call returns.
        self._times[step["step"]] = (began, time.perf_counter() if is_done else None)

    def read(self, metrics: Metrics) -> Metrics:
        """The speed of a step that has just been waited for."""
        began, end = self._times.pop(metrics["step"])
        began, self._last_end = max(began, self._last_end), end or time.perf_counter()
        rate = metrics["tokens"] / max(self._last_end - began, 1e-9)
        return {"tokens_per_second": rate, "arithmetic_share": rate / self._most_tokens_per_second}


@functools.cache
def matmul_flops_per_second(precision: str) -> float:
    """The best rate of one device on a large matrix multiplication."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, seconds = jnp.ones((size, size), precision), []
    multiply = jax.jit(lambda w, x: Linear({"weight": w})(x, context=Context(dtype=precision)))
    for _ in range(5):
        began = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def flops_per_token(
    config: Config, lengths: Mapping[str, float], trained: Collection[str], trained_share: float
) -> float:
    """An estimate from the config. Padding and recomputation do not count as work.

    The gradient of the activations costs as much as the forward pass, and so does that of the
    weights. An encoder with nothing to train in it or below it needs neither.

    Args:
        lengths: of the average example's source and target.
        trained: the paths of the weights that are trained.
        trained_share: of all the weights.
    """

    def forward(config: Config, source: float, target: float) -> int:
        sizes = max(round(source), 1), max(round(target), 1)
        return estimate_costs(config, "float32", 1, *sizes, 1).forward_flops or 0

    if len(config.sides) == 1:
        flops = sum(forward(config, x, x) for x in lengths.values()) * (2 + trained_share)
    else:
        whole, frozen = forward(config, lengths["source"], lengths["target"]), 0
        if not any(
            x.startswith(("encoder", "embedding", "source_embedding", "front_end")) for x in trained
        ):
            encoder = replace(config, decoder_layers=0, head="none", labels=())
            frozen = forward(encoder, lengths["source"], 1)
        flops = frozen + (whole - frozen) * (2 + trained_share)
    return flops / sum(lengths.values())


class Profiler:
    """Traces a few steps after the first, which compiles. With no folder it does nothing."""

    def __init__(self, folder: Path | None, done: int, steps: int) -> None:
        self._folder, self._first = folder, min(done + 1, steps - 1)
        self._is_tracing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def before_step(self, done: int, under_way: Any) -> None:
        if self._folder and done in (self._first, self._first + _PROFILED_STEPS):
            jax.block_until_ready(under_way)
            self._stop()
            if done == self._first:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # Python's calls would drown the operations.
                jax.profiler.start_trace(
                    self._folder, create_perfetto_trace=True, profiler_options=options
                )
                self._is_tracing = True

    def _stop(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
