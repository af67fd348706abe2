"""Compile the CPU kernels on first use, and register them with XLA."""

import ctypes
import functools
import hashlib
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
_FEATURES = ("avx2", "fma", "f16c")
_FLAGS = (
    *(f"-m{name}" for name in _FEATURES),
    "-O2",
    "-std=c++20",
    "-shared",
    "-fPIC",
    "-DNDEBUG",
    "-w",
)
_TARGETS = ("jaxbart_linear", "jaxbart_attention")


def _library() -> Path | None:
    """The compiled kernels, or None if they are not built and there is no compiler."""
    digest = hashlib.sha256(repr(_FLAGS).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = compiled_code_folder() / f"kernels-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        return None
    # Built aside and renamed, so that no other process loads half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        files = [f"-I{jax.ffi.include_dir()}", str(_SOURCES / "handlers.cc"), "-o", str(built)]
        run = subprocess.run([*compiler, *_FLAGS, *files], capture_output=True, text=True)
        if run.returncode:
            raise OSError(f"{compiler[0]} failed: {run.stderr.strip()[:200]}")
        built.replace(library)
    return library


@functools.cache
def register_kernels() -> bool:
    """Make the kernels callable through `jax.ffi`. False where they cannot run."""
    if not cpu_features().issuperset(_FEATURES):
        return False
    try:
        if (path := _library()) is None:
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
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)))
    return True
