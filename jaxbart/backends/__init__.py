"""The fastest `Backend` on each kind of device, for inference and for training."""

import os
from dataclasses import replace

from jaxbart.backends import trials
from jaxbart.backends.accelerator import AcceleratorBackend
from jaxbart.backends.blockwise import BlockwiseBackend
from jaxbart.backends.cpu import NativeBackend, cpu_backend
from jaxbart.backends.gpu import GpuBackend
from jaxbart.config import Config, Precision
from jaxbart.functional.backend import Backend

_CPU_BLOCK = 256


def reads_float16(platform: str) -> bool:
    """Only the CPU kernels read float16 weights faster than float32."""
    return platform == "cpu" and isinstance(cpu_backend("float32"), NativeBackend)


def fastest_backend(platform: str, config: Config, precision: Precision) -> Backend:
    """For weights in `precision`, and rows that hold one example each, padded at the end."""
    if platform == "cpu":
        return replace(cpu_backend(precision), cache_dtype=_narrow_type(precision))
    return divisible_backend(platform, config, precision)


def divisible_backend(platform: str, config: Config, precision: Precision) -> Backend:
    """The same, for a model divided among devices, which the CPU kernels cannot be."""
    narrow = _narrow_type(precision)
    backend = _accelerator(platform)(compute_dtype=narrow, cache_dtype=narrow, pads_at_end=True)
    return replace(
        backend,
        fuses_steps=config.has_decoder and _works(replace(backend, fuses_steps=True), config),
        fuses_sequences=_works(replace(backend, fuses_sequences=True), config),
    )


def training_backend(platform: str, config: Config, precision: Precision) -> Backend:
    """One that has gradients, and computes in `precision` whatever the weights are stored in."""
    if platform == "cpu":
        return BlockwiseBackend(compute_dtype=precision, block=_CPU_BLOCK)
    backend = _accelerator(platform)(compute_dtype=precision, fuses_sequences=True)
    return replace(backend, fuses_sequences=_works(backend, config))


def _narrow_type(precision: Precision) -> str | None:
    """Beside narrow weights, keys and values in float32 would be much of what a step reads."""
    return None if precision == "float32" else "bfloat16"


def _accelerator(platform: str) -> type[AcceleratorBackend]:
    if platform == "tpu":
        from jaxbart.backends.tpu import TpuBackend  # Late, since Pallas is slow to import.

        return TpuBackend
    return GpuBackend if platform in ("gpu", "cuda") else AcceleratorBackend


def _works(backend: AcceleratorBackend, config: Config) -> bool:
    has_kernels = type(backend) is not AcceleratorBackend and backend.compute_dtype == "bfloat16"
    if not has_kernels or os.environ.get("JAXBART_KERNELS") == "0":
        return False
    return all(trials.kernel_works(backend, config.stack(x).head_width) for x in config.sides)
