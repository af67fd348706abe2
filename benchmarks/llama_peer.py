"""llama.cpp, built for this processor, and checkpoints converted for it.

Packaged builds lack the newer vector instructions, so this compiles the copy in the source archive
of its Python binding. That needs CMake and a C++ compiler.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import peers
from benchmarks.machine import THREADS
from jaxbart.cache import compiled_code_folder

BINDING, ITS_REQUIREMENT = "0.3.38", "diskcache==5.6.3"
_UNUSED_PARTS = ("COMMON", "TOOLS", "TESTS", "EXAMPLES", "APP")


def environment() -> dict[str, str]:
    """What lets the peers' Python import `llama_cpp`."""
    source = _built()
    libraries = source / "vendor" / "llama.cpp" / "build" / "bin"
    return {"PYTHONPATH": str(source), "LLAMA_CPP_LIB_PATH": str(libraries)}


def converted(model: str) -> Path:
    """A folder with the model in Q8_0, as `model.gguf`, and its `tokenizer.json`."""
    folder = peers.HOME / "gguf" / model.replace("/", "--")
    if not (folder / "model.gguf").exists():
        original = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(f"{original}/tokenizer.json", folder / "tokenizer.json")
        script = _built() / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        _run(peers.interpreter(), script, original, "--outtype=q8_0", f"--outfile={folder}/partial")
        (folder / "partial").rename(folder / "model.gguf")
    return folder


def _built() -> Path:
    home = peers.HOME / "llama.cpp" / compiled_code_folder().name  # That name has the processor's.
    source = home / f"llama_cpp_python-{BINDING}"
    if (receipt := source / "built").exists():
        return source
    if not shutil.which("cmake"):
        sys.exit("Building llama.cpp needs CMake; install it, or choose other rows with --only.")
    print(f"Building llama.cpp in {source}", file=sys.stderr)
    pip = (peers.interpreter(), "-m", "pip", "--quiet")
    with tempfile.TemporaryDirectory() as downloads:
        archive = ("--no-binary=llama-cpp-python", f"llama-cpp-python=={BINDING}")
        _run(*pip, "download", "--no-deps", "--dest", downloads, *archive)
        shutil.unpack_archive(next(Path(downloads).iterdir()), home, filter="data")
    _run(*pip, "install", "--upgrade", "--target", source, ITS_REQUIREMENT)
    code = source / "vendor" / "llama.cpp"
    settings = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_BUILD_{x}=OFF" for x in _UNUSED_PARTS)]
    _run("cmake", "-S", code, "-B", code / "build", "-DBUILD_SHARED_LIBS=ON", *settings)
    _run("cmake", "--build", code / "build", "--target", "llama", "--parallel", THREADS)
    receipt.touch()
    return source


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
