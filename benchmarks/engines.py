"""Engines as subprocesses, so that each has its own libraries, threads and peak memory."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks import peers
from benchmarks.machine import THREADS
from benchmarks.workers.protocol import Output

ROOT = Path(__file__).parent.parent
CPU_ONLY = {"JAX_PLATFORMS": "cpu"}  # Where the peers run.
ROUNDS = 3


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


class Checkout(NamedTuple):
    """A copy of this project, and a Python that can run it."""

    folder: Path = ROOT
    python: str = sys.executable


def add_release_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--release", type=Path, help="a checkout of an earlier jaxbart, to run too")
    parser.add_argument("--release-python", default=sys.executable, help="if it needs its own")


def chosen_release(arguments: argparse.Namespace) -> Checkout | None:
    if arguments.release is None:
        return None
    if not (arguments.release / "benchmarks/workers/with_jaxbart.py").exists():
        sys.exit(f"error: {arguments.release} is no checkout of jaxbart; use `git worktree add`.")
    if not (python := shutil.which(arguments.release_python)):
        sys.exit(f"error: {arguments.release_python} cannot be run; check --release-python.")
    return Checkout(arguments.release.resolve(), os.path.abspath(python))


class Engine:
    """A fresh process that runs `model` with jaxbart, transformers or ctranslate2.

    With a `release`, jaxbart is that checkout's, which runs its own worker.
    """

    def __init__(
        self,
        name: str,
        model: str,
        precision: str,
        *,
        job: str = "with",
        environment: dict[str, str] | None = None,
        release: Checkout | None = None,
        **settings: Any,
    ) -> None:
        self.name = name
        folder, python = release or Checkout()
        if name != "jaxbart":
            python = str(peers.interpreter())
        if name == "ctranslate2":
            model = str(peers.converted_for_ctranslate2(model, precision))
        settings |= {"model": model, "precision": precision, "threads": THREADS}
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.workers.{job}_{name}", json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


@contextmanager
def loaded[Name](starters: Mapping[Name, Callable[[], Engine]]) -> Iterator[dict[Name, Engine]]:
    """Every engine, done loading so that none competes with another's turn."""
    with ExitStack() as stack:
        engines = {name: stack.enter_context(start()) for name, start in starters.items()}
        for engine in engines.values():
            engine.summarize([])
        yield engines


def take_turns[Name](
    runs: Mapping[Name, Callable[[list[Any]], Reply]], rounds: Iterable[Sequence[Any]]
) -> dict[Name, list[Reply]]:
    """Each run gets each round's inputs in turn, so that the machine's drift hits all alike."""
    replies = {name: list[Reply]() for name in runs}
    for inputs in rounds:
        for name, run in runs.items():
            replies[name].append(reply := run(list(inputs)))
            print(f"{name}: {reply.warm_seconds:.1f} s", file=sys.stderr)
    return replies
