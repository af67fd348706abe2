"""Engines as subprocesses, so that each has its own libraries, threads and peak memory."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks import peers
from benchmarks.machine import THREADS
from benchmarks.workers.protocol import Output

ROOT = Path(__file__).parent.parent
CPU_ONLY = {"JAX_PLATFORMS": "cpu"}  # Where the peers run.


class Reply(NamedTuple):
    outputs: list[Output]
    seconds: float
    peak_memory_bytes: int
    compile_seconds: float  # The part of `seconds` spent tracing and compiling.
    version: str

    @property
    def warm_seconds(self) -> float:
        return self.seconds - self.compile_seconds

    @property
    def tokens(self) -> int:
        return sum(len(output["tokens"]) for output in self.outputs)


class Engine:
    """A fresh process that runs `model` with jaxbart, transformers or ctranslate2."""

    def __init__(
        self,
        name: str,
        model: str,
        precision: str,
        *,
        job: str = "with",
        environment: dict[str, str] | None = None,
        **settings: Any,
    ) -> None:
        self.name = name
        python = sys.executable if name == "jaxbart" else peers.interpreter()
        if name == "ctranslate2":
            model = str(peers.converted_for_ctranslate2(model, precision))
        settings |= {"model": model, "precision": precision, "threads": THREADS}
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.workers.{job}_{name}", json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | CPU_ONLY | (environment or {}),
        )

    def summarize(self, texts: list[Any], batch_size: int = 1, **options: Any) -> Reply:
        assert self._process.stdin
        assert self._process.stdout
        request = {"texts": texts, "batch_size": batch_size, "options": options}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"The {self.name} worker stopped; its error is above.")
        return Reply(**json.loads(line))

    def wait_until_loaded(self) -> None:
        """So that its loading does not compete with another engine's turn."""
        self.summarize([])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


def take_turns(
    engines: dict[str, Engine],
    inputs: list[Any],
    batch_size: int = 1,
    *,
    warm_up: list[Any],
    **options: Any,
) -> dict[str, list[Reply]]:
    """Three rounds, once every engine has loaded and run `warm_up`."""
    for engine in engines.values():
        engine.summarize(warm_up, batch_size, **options)
    rounds = [
        {name: x.summarize(inputs, batch_size, **options) for name, x in engines.items()}
        for _ in range(3)
    ]
    return {name: [replies[name] for replies in rounds] for name in engines}


def peer_outputs(
    name: str, model: str, precision: str, texts: list[str], batch_size: int, **options: Any
) -> list[Output]:
    """A pinned peer's summaries. They take minutes and never change, so they are kept."""
    job = json.dumps([peers.REQUIREMENTS, name, model, precision, texts, batch_size, options])
    kept = peers.HOME / "outputs" / f"{hashlib.sha256(job.encode()).hexdigest()}.json"
    if not kept.exists():
        with Engine(name, model, precision) as engine:
            outputs = engine.summarize(texts, batch_size, **options).outputs
        kept.parent.mkdir(parents=True, exist_ok=True)
        partial = kept.with_suffix(".partial")
        partial.write_text(json.dumps(outputs))
        partial.rename(kept)
    return list(json.loads(kept.read_text()))
