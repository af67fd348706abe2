"""Find the CPU kernels for this processor, or build them, and register them with XLA."""

import ctypes
import functools
import logging
import os
import platform
import sys
import warnings
from pathlib import Path

import jax

from jaxbart.backends.compiler import (
    InstructionSet,
    build_library,
    find_compiler,
    find_library,
    instruction_sets_of,
)
from jaxbart.cache import compiled_code_folder
from jaxbart.host import cpu_features, usable_cores

_INSTALLED = Path(__file__).parent / "built"  # What setup.py compiled.
_KERNELS = ("linear", "transpose", "attention", "normalize", "quantize", "log_sum_exp", "top_k")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64.


def supported_instruction_sets() -> list[InstructionSet]:
    """Those that this processor can run, the fastest first."""
    # macOS lists no features, and all of its Arm processors have dot products.
    features = {"asimddp"} if sys.platform == "darwin" else cpu_features()
    candidates = instruction_sets_of(platform.machine())
    listed = (each for each in candidates if features.issuperset(each.features))
    return [each for each in listed if not each.has_tiles or _may_use_tiles()]


@functools.cache
def _may_use_tiles() -> bool:
    """Linux kills a process that uses AMX without asking, and some sandboxes refuse."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return ctypes.CDLL(None).syscall(*request) == 0


def best_instruction_set() -> InstructionSet | None:
    """None where the kernels cannot run, or JAXBART_KERNELS=0 turns them off."""
    if os.environ.get("JAXBART_KERNELS") == "0":
        return None
    # The AMX build needs a newer compiler than the others, and has to pass a check as it loads.
    usable = (x for x in supported_instruction_sets() if not x.has_tiles or load_kernels(x))
    return next(usable, None)


def target_name(kernel: str, instructions: InstructionSet) -> str:
    return f"jaxbart_{kernel}_{instructions.name}"


def _library(instructions: InstructionSet) -> Path | None:
    """The compiled kernels, or None if they are not built and there is no compiler."""
    headers = Path(jax.ffi.include_dir())
    if installed := find_library(instructions, headers, _INSTALLED):
        return installed
    cache = compiled_code_folder()
    if cached := find_library(instructions, headers, cache):
        return cached
    if (compiler := find_compiler()) is None:
        return None
    logging.getLogger("jaxbart").info("Building the CPU kernels, once for this machine")
    return build_library(compiler, instructions, headers, cache)


@functools.cache
def load_kernels(instructions: InstructionSet) -> ctypes.CDLL | None:
    """Their library, which `jax.ffi` can then call too. None if it cannot be had."""
    try:
        if (path := _library(instructions)) is None:
            return None
        library = ctypes.CDLL(str(path))
        handlers = {kernel: getattr(library, f"jaxbart_{kernel}") for kernel in _KERNELS}
        library.jaxbart_limit_threads(usable_cores())
        if instructions.has_tiles and not library.jaxbart_tiles_agree():
            raise OSError("its results differ from those of VNNI")
    except (OSError, AttributeError) as error:  # The second, if the library lacks a symbol.
        warnings.warn(
            f"Running without AMX ({error})."
            if instructions.has_tiles
            else f"Running without the faster CPU kernels ({error}). They need a C++20 compiler "
            "and a private JAXBART_CACHE folder; set JAXBART_KERNELS=0 to do without them quietly.",
            stacklevel=2,
        )
        return None
    for kernel, handler in handlers.items():
        jax.ffi.register_ffi_target(target_name(kernel, instructions), jax.ffi.pycapsule(handler))
    return library
