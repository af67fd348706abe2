"""The fastest `Ops` for inference on each kind of device."""

import os

from jaxbart.config import Config, Precision
from jaxbart.functional.ops import PLAIN, Ops
from jaxbart.host import cpu_features
from jaxbart.kernels.build import register_kernels
from jaxbart.kernels.cpu import NativeOps, XlaCpuOps
from jaxbart.kernels.gpu import FusedAttentionOps, has_cudnn_attention


def _allowed() -> bool:
    return os.environ.get("JAXBART_KERNELS") != "0"


def reads_float16(platform: str) -> bool:
    """Only the CPU kernels read float16 weights faster than float32."""
    return platform == "cpu" and _allowed() and register_kernels()


def fastest_ops(platform: str, config: Config, precision: Precision) -> Ops:
    allowed = _allowed()
    if platform == "cpu":
        if allowed and register_kernels():
            return NativeOps(only_few_rows="avx512f" in cpu_features())
        return XlaCpuOps()
    head_width = config.stack(config.sides[0]).head_width
    if platform == "gpu" and allowed and precision != "float32" and has_cudnn_attention(head_width):
        return FusedAttentionOps()
    return PLAIN
