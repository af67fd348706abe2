"""Compile the CPU kernels on first use, and register them with XLA."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax

from jaxbart.host import compiled_code_folder, cpu_features

_SOURCES = Path(__file__).parent / "native"
_AVX2 = ("avx2", "fma", "f16c")
_FEATURES_BY_LANES = {8: _AVX2, 16: (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")}
_FLAGS = ("-O2", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-w")
_TARGETS = ("jaxbart_linear", "jaxbart_attention")


def supported_lanes() -> list[int]:
    """The widths, in floats, of the vectors for which this processor can run the kernels."""
    return [lanes for lanes, needs in _FEATURES_BY_LANES.items() if cpu_features() >= set(needs)]


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _library(lanes: int) -> Path | None:
    """The compiled kernels, or None if they are not built and there is no compiler."""
    flags = [*(f"-m{name}" for name in _FEATURES_BY_LANES[lanes]), *_FLAGS]
    sources = [*sorted(_SOURCES.iterdir()), *sorted(Path(jax.ffi.include_dir()).rglob("*.h"))]
    key = _digest(repr(flags).encode(), *(source.read_bytes() for source in sources))
    cache = compiled_code_folder()
    # Loading a truncated library kills the process, so its name ends in its own digest.
    for library in cache.glob(f"kernels-{key}-*.so"):
        if library.stem.endswith(_digest(library.read_bytes())):
            return library
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        return None
    logging.getLogger("jaxbart").info("Building the CPU kernels, once for this machine")
    # Built aside and renamed, so that no other process loads half a file.
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder, "kernels.so")
        files = [f"-I{jax.ffi.include_dir()}", str(_SOURCES / "handlers.cc"), "-o", str(built)]
        run = subprocess.run([*compiler, *flags, *files], capture_output=True, text=True)
        if run.returncode:
            raise OSError(f"{compiler[0]} failed: {run.stderr.strip()[:200]}")
        return built.replace(cache / f"kernels-{key}-{_digest(built.read_bytes())}.so")


@functools.cache
def register_kernels(lanes: int) -> bool:
    """Make the kernels callable through `jax.ffi`. False where they cannot run."""
    if lanes not in supported_lanes():
        return False
    try:
        if (path := _library(lanes)) is None:
            return False
        library = ctypes.CDLL(str(path))
    except OSError as error:
        warnings.warn(
            f"Running without the faster CPU kernels ({error}). They need a C++20 compiler and a "
            "private JAXBART_CACHE folder; set JAXBART_KERNELS=0 to do without them quietly.",
            stacklevel=2,
        )
        return False
    for target in _TARGETS:
        handler = jax.ffi.pycapsule(getattr(library, target))
        jax.ffi.register_ffi_target(f"{target}_{lanes}", handler)
    return True
