"""The peers' own environment, and the checkpoint converted for CTranslate2."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxbart", "benchmarks")
REQUIREMENTS = ["torch==2.13.0", "transformers==5.27.1", "ctranslate2==4.9.4"]


def interpreter() -> Path:
    """A Python that has the peers, installed on first use."""
    folder = HOME / "peers"
    python, receipt = folder / "bin" / "python", folder / "requirements.txt"
    wanted = "\n".join(REQUIREMENTS)
    if not (receipt.exists() and receipt.read_text() == wanted):
        print(f"Installing the peers in {folder}", file=sys.stderr)
        base = shutil.which("python3.11") or sys.executable
        subprocess.run([base, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        receipt.write_text(wanted)
    return python


def converted_for_ctranslate2(model: str, precision: str) -> Path:
    """The folder that CTranslate2 loads, stored in the precision that it will run in."""
    folder = HOME / "ctranslate2" / model.strip("/").replace("/", "--") / precision
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        converter = [interpreter(), "-m", "ctranslate2.converters.transformers"]
        arguments = ["--model", model, "--output_dir", partial, "--quantization", precision]
        copies = ["--copy_files", "tokenizer.json", "generation_config.json"]
        subprocess.run([*converter, *arguments, *copies, "--force"], check=True)  # type: ignore[list-item]
        partial.rename(folder)
    return folder
