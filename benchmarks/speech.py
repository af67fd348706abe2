"""English speech with its texts: Asterisk's voice prompts (Allison Smith; CC BY-SA 3.0)."""

import gzip
import sys
import wave
from pathlib import Path

import numpy as np

from benchmarks.peers import HOME
from jaxbart.config import SAMPLE_RATE
from jaxbart.files.audio import Audio

_PACKAGES = "asterisk-core-sounds-en asterisk-core-sounds-en-g722"
_SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
_TEXTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
_FEWEST_WORDS = 8

Recording = tuple[str, str]  # A WAV file, and what is said in it.


def is_installed() -> bool:
    return _TEXTS.exists() and _SOUNDS.exists()


def recordings(count: int, prompts_in_each: int, _: Path) -> list[Recording]:
    """Whole sentences, with no digit that could be written in two ways."""
    if not is_installed():
        sys.exit(f"error: the rows of speech need Debian's packages {_PACKAGES}; install them.")
    lines = gzip.decompress(_TEXTS.read_bytes()).decode().splitlines()
    prompts = [
        (_SOUNDS / f"{name}.g722", text)
        for name, _colon, text in (line.partition(": ") for line in lines)
        if len(text.split()) >= _FEWEST_WORDS and set(text).isdisjoint("0123456789[(<*#")
    ]
    (folder := HOME / "speech").mkdir(parents=True, exist_ok=True)
    found = []
    for index in range(count):
        paths, texts = zip(*prompts[index * prompts_in_each :][:prompts_in_each], strict=True)
        samples = np.concatenate([x for path in paths for x in Audio.of(path, "").blocks()])
        with wave.open(name := str(folder / f"{prompts_in_each}-{index}.wav"), "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes((samples * 32767).astype("<i2").tobytes())
        found.append((name, " ".join(texts)))
    return found
