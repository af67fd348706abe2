"""The fastest `Backend` for inference on each kind of device."""

import os
from dataclasses import replace

from jaxbart.backends.blockwise import BlockwiseBackend
from jaxbart.backends.cpu import NativeBackend, cpu_backend
from jaxbart.backends.gpu import FusedAttentionBackend, has_cudnn_attention
from jaxbart.config import Config, Precision
from jaxbart.functional.backend import PLAIN, Backend

_CPU_BLOCK = 256


def _allowed() -> bool:
    return os.environ.get("JAXBART_KERNELS") != "0"


def reads_float16(platform: str) -> bool:
    """Only the CPU kernels read float16 weights faster than float32."""
    return platform == "cpu" and isinstance(cpu_backend("float32"), NativeBackend)


def fastest_backend(platform: str, config: Config, precision: Precision) -> Backend:
    # Beside narrow weights, keys and values would be much of what a step reads.
    cache_dtype = None if precision == "float32" else "bfloat16"
    return replace(_for_device(platform, config, precision), cache_dtype=cache_dtype)


def training_backend(platform: str, config: Config, precision: Precision) -> Backend:
    """One that has gradients, and computes in `precision` whatever the weights are stored in."""
    if platform == "cpu":
        return BlockwiseBackend(compute_dtype=precision, block=_CPU_BLOCK)
    return BlockwiseBackend(compute_dtype=precision)


def _for_device(platform: str, config: Config, precision: Precision) -> Backend:
    if platform == "cpu":
        return cpu_backend(precision)
    head_width = config.stack(config.sides[0]).head_width
    may_fuse = platform == "gpu" and _allowed() and precision != "float32"
    return FusedAttentionBackend() if may_fuse and has_cudnn_attention(head_width) else PLAIN
