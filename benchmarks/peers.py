"""The peers' own environment, their answers, and checkpoints converted for them."""

import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxbart.cache import cache_home
from jaxbart.storage import write_json

ROOT = Path(__file__).parent.parent
HOME = cache_home() / "benchmarks"
REQUIREMENTS = [
    "torch==2.13.0",
    "transformers==5.27.1",
    "ctranslate2==4.9.4",
    "onnxruntime==1.32.0",
    "onnx==1.24.0",
    "openvino==2026.5.1",
    "sentencepiece==0.2.3",
    "trl==1.21.0",
    "peft==0.22.0",
    "faster-whisper==1.2.1",
]


def _base_python() -> str:
    """Python 3.11 if there is one, else ours. Inside the project, pyenv would hide it."""
    found = shutil.which("python3.11")
    runs = found and subprocess.run([found, "-V"], capture_output=True, cwd="/").returncode == 0
    return found if found and runs else sys.executable


def interpreter() -> Path:
    """A Python that has the peers, installed on first use."""
    folder = HOME / "peers"
    python, receipt = folder / "bin" / "python", folder / "requirements.txt"
    wanted = "\n".join(REQUIREMENTS)
    if not (receipt.exists() and receipt.read_text() == wanted):
        print(f"Installing the peers in {folder}", file=sys.stderr)
        subprocess.run([_base_python(), "-m", "venv", "--clear", folder], check=True, cwd="/")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        receipt.write_text(wanted)
    return python


def remembered(question: Any, ask: Callable[[], Any]) -> Any:
    """A pinned peer's answer. It takes minutes and never changes, so it is kept."""
    digest = hashlib.sha256(json.dumps([REQUIREMENTS, question]).encode()).hexdigest()
    kept = HOME / "answers" / f"{digest}.json"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_json(kept, {"answer": ask()})
    return json.loads(kept.read_text())["answer"]


def converted(engine: str, model: str, precision: str) -> Path:
    """The folder that "ctranslate2" or "onnx" loads, in the precision that it will run in."""
    folder = HOME / engine / model.strip("/").replace("/", "--") / precision
    if not folder.exists():
        partial = str(folder.with_suffix(".partial"))
        command = [
            str(interpreter()),
            "-m",
            "benchmarks.workers.export_onnx",
            model,
            precision,
            partial,
        ]
        if engine == "ctranslate2":
            command = [str(interpreter().with_name("ct2-transformers-converter")), "--force"]
            command += ["--model", model, "--output_dir", partial, "--quantization", precision]
            command += ["--copy_files", "tokenizer.json", "generation_config.json"]
        subprocess.run(command, check=True, cwd=ROOT)
        Path(partial).rename(folder)
    return folder
