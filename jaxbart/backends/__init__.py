"""The fastest `Backend` for inference on each kind of device."""

import os

from jaxbart.backends.build import register_kernels, supported_lanes
from jaxbart.backends.cpu import NativeBackend, XlaCpuBackend
from jaxbart.backends.gpu import FusedAttentionBackend, has_cudnn_attention
from jaxbart.config import Config, Precision
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.host import cpu_features

# Where a processor has these, XLA uses them, and the kernels do not.
_DOT_PRODUCT_INSTRUCTIONS = {"int8": "avx512_vnni", "bfloat16": "avx512_bf16"}


def _allowed() -> bool:
    return os.environ.get("JAXBART_KERNELS") != "0"


def _kernel_lanes() -> int:
    """The width of the CPU kernels to use, or 0 for none."""
    lanes = max(supported_lanes(), default=0)
    return lanes if _allowed() and register_kernels(lanes) else 0


def reads_float16(platform: str) -> bool:
    """Only the CPU kernels read float16 weights faster than float32."""
    return platform == "cpu" and _kernel_lanes() > 0


def fastest_backend(platform: str, config: Config, precision: Precision) -> Backend:
    if platform == "cpu":
        if lanes := _kernel_lanes():
            xla_is_faster = _DOT_PRODUCT_INSTRUCTIONS.get(precision) in cpu_features()
            return NativeBackend(lanes=lanes, only_few_rows=xla_is_faster)
        return XlaCpuBackend()
    head_width = config.stack(config.sides[0]).head_width
    may_fuse = platform == "gpu" and _allowed() and precision != "float32"
    return FusedAttentionBackend() if may_fuse and has_cudnn_attention(head_width) else PLAIN
