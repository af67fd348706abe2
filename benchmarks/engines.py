"""Engines as subprocesses, so that each has its own libraries, threads and peak memory."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from benchmarks import llama_peer, peers
from benchmarks.machine import THREADS
from benchmarks.workers.protocol import Output


class Reply(NamedTuple):
    outputs: list[Output]
    seconds: float
    peak_memory_bytes: int

    @property
    def work(self) -> int:
        """Generated tokens, or else inputs."""
        return sum(len(output.get("tokens", [0])) for output in self.outputs)


class Engine:
    """A fresh process that runs `model` with the worker of that name in `workers/`.

    It uses every core, or only the one whose number is `core`.
    """

    def __init__(
        self,
        name: str,
        model: str,
        precision: str,
        task: str = "generate",
        *,
        environment: dict[str, str] | None = None,
        core: int | None = None,
        **settings: Any,
    ) -> None:
        self._name = name
        python = sys.executable if name in ("jaxbart", "jax") else str(peers.interpreter())
        if name in ("ctranslate2", "onnx"):
            model = str(peers.converted(name, model, precision))
        elif name == "faster_whisper":
            model = str(peers.converted("ctranslate2", model, precision))
        elif name == "llama":
            model = str(llama_peer.converted(model))
            environment = (environment or {}) | llama_peer.environment()
        settings |= {"model": model, "precision": precision, "threads": THREADS, "task": task}
        worker = f"benchmarks.workers.{'train' if task == 'train' else 'with'}_{name}"
        pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
        self._process = subprocess.Popen(
            [*pinned, python, "-m", worker, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=peers.ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu"} | (environment or {}),
        )

    def run(self, inputs: list[Any], batch_size: int | None = None, /, **options: Any) -> Reply:
        """`batch_size` is a peer's. With 1, every engine gets one input in each call."""
        assert self._process.stdin
        assert self._process.stdout
        request = {"inputs": inputs, "batch_size": batch_size, "options": options}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"The {self._name} worker stopped; its error is above.")
        return Reply(*json.loads(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


class EngineOnEachCore(Engine):
    """Processes that share nothing: what one process would reach if it wasted none of its cores."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        self._engines = [Engine(*arguments, core=x, **settings) for x in os.sched_getaffinity(0)]

    def run(self, inputs: list[Any], batch_size: int | None = None, /, **options: Any) -> Reply:
        """Each gets a share of the inputs. Their speeds add up, so that none counts as waiting."""
        engines = self._engines[: len(inputs)]
        count = len(engines)

        def run_share(index: int) -> Reply:
            return engines[index].run(inputs[index::count], batch_size, **options)

        with ThreadPoolExecutor(count) as threads:
            replies = list(threads.map(run_share, range(count)))
        outputs = [replies[index % count].outputs[index // count] for index in range(len(inputs))]
        seconds = sum(x.work for x in replies) / sum(x.work / x.seconds for x in replies)
        return Reply(outputs, seconds, sum(x.peak_memory_bytes for x in replies))

    def __exit__(self, *_: object) -> None:
        for engine in self._engines:
            engine.__exit__()
