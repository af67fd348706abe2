"""Random weights and sources, for benchmarks that need no download and no peer."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.machine import describe_cpu
from jaxbart.backends import fastest_backend
from jaxbart.config import Config, Precision
from jaxbart.engine.weights import Replica
from jaxbart.hub.family import NATIVE, Stored
from jaxbart.hub.weights import build_params

ROUNDS = 3


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--preset", default="bart-base", choices=["bart-base", "bart-large"])
    return parser


def describe_device() -> str:
    device = jax.local_devices()[0]
    return describe_cpu() if device.platform == "cpu" else device.device_kind


def random_replica(config: Config, precision: Precision) -> Replica:
    random = np.random.default_rng(0)

    def draw(stored: Stored) -> Iterator[np.ndarray]:
        is_norm_scale = stored.names[0].endswith("scale")
        yield is_norm_scale + 0.07 * (random.random(stored.shape, np.float32) - 0.5)

    device = jax.local_devices()[0]
    params = jax.device_put(build_params(NATIVE.layout(config), precision, draw), device)
    return Replica(params, config, fastest_backend(device.platform, config, precision), device)


def random_sources(config: Config, count: int, length: int) -> np.ndarray:
    """Ids that do not repeat within a source."""
    random = np.random.default_rng(0)
    return np.stack([random.permutation(config.vocab_size)[:length] for _ in range(count)])


def warm_seconds(run: Callable[[], Any]) -> tuple[float, Any]:
    """The median time of `run` after one call to compile it, and what it returns."""
    seconds = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), result
