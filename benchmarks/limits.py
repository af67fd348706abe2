"""What this machine can do at most, and so the least time that the encoder and a step can take."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.machine import THREADS
from jaxbart.backends.build import best_instruction_set
from jaxbart.backends.compiler import FLAGS, SOURCES, find_compiler
from jaxbart.config import Config

_TURNS = 2_000_000
_UNCACHED_BYTES = 2**30
_SAMPLES = 100  # Some seconds of them, since a shared machine has slow spells.


class Limits(NamedTuple):
    """Per second, for all threads together."""

    float_products: float
    byte_products: float
    memory_bytes: float

    def facts(self) -> dict[str, float]:
        return {
            "float32 limit, G multiply-adds/s": self.float_products / 1e9,
            "int8 limit, G multiply-adds/s": self.byte_products / 1e9,
            "memory limit, GB/s": self.memory_bytes / 1e9,
        }

    def encoder_seconds(self, config: Config, lengths: Sequence[int], precision: str) -> float:
        """For the mean source, with its keys and values, if every product is in `precision`."""
        width, tokens = config.d_model, np.array(lengths, float)
        per_token = config.encoder_layers * (4 * width + 2 * config.encoder_ffn_dim) * width
        per_token += config.decoder_layers * 2 * width**2
        rate = self.byte_products if precision == "int8" else self.float_products
        attention = config.encoder_layers * 2 * width * tokens**2
        return float(np.mean(per_token * tokens + attention) / rate)

    def token_seconds(
        self, config: Config, lengths: Sequence[int], weight_bytes: int, batch: int
    ) -> float:
        """To read a step's weights, which a batch shares, and one source's keys and values."""
        per_layer = 6 * config.d_model + 2 * config.decoder_ffn_dim
        weights = config.d_model * (config.decoder_layers * per_layer + config.vocab_size)
        memory = config.decoder_layers * 2 * config.d_model * float(np.mean(lengths))
        memory_bytes = memory * (1 if weight_bytes == 1 else 4)
        return (weights * weight_bytes / batch + memory_bytes) / self.memory_bytes


def measure_limits() -> Limits | None:
    """None where the kernels cannot be built."""
    instructions, compiler = best_instruction_set(), find_compiler()
    if not (instructions and compiler):
        return None
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("peaks.cc"), Path(folder, "peaks.so")
        flags = [*instructions.flags, *FLAGS, "-shared", "-fPIC", f"-I{SOURCES}"]
        subprocess.run([*compiler, *flags, source, "-o", built], check=True)
        peaks = ctypes.CDLL(str(built))
    for function in (peaks.multiply_floats, peaks.multiply_bytes, peaks.read_memory):
        function.restype = ctypes.c_int64
    parts = np.ones((THREADS, _UNCACHED_BYTES // THREADS // 64 * 64), np.uint8)
    turns, size = ctypes.c_int64(_TURNS), ctypes.c_int64(parts.shape[1])
    works: list[Callable[[int], int]] = [
        lambda _: peaks.multiply_floats(turns),
        lambda _: peaks.multiply_bytes(turns),
        lambda thread: peaks.read_memory(parts[thread].ctypes, size),
    ]
    with ThreadPoolExecutor(THREADS) as pool:
        samples = [[_rate(pool, work) for work in works] for _ in range(_SAMPLES)]
    return Limits(*np.max(samples, axis=0).tolist())


def _rate(pool: ThreadPoolExecutor, work: Callable[[int], int]) -> float:
    start = time.perf_counter()
    return sum(pool.map(work, range(THREADS))) / (time.perf_counter() - start)
