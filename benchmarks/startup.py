"""Seconds from process start to the first summary, with the checkpoint already downloaded."""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.articles import MODEL
from benchmarks.engines import CPU_ONLY, Engine
from benchmarks.report import Table


def _command_line(text: str, precision: str, options: dict[str, Any], cache: str) -> float:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "jaxbart", "summarize", "-", "--long=truncate", *flags]
    # A cache that JAX was told of would make the first run warm.
    inherited = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    start = time.perf_counter()
    subprocess.run(
        [*command, f"--precision={precision}"],
        input=text.encode(),
        capture_output=True,
        check=True,
        env=inherited | CPU_ONLY | {"JAXBART_CACHE": cache},
    )
    return time.perf_counter() - start


def _peer(name: str, text: str, precision: str, options: dict[str, Any]) -> float:
    start = time.perf_counter()
    with Engine(name, MODEL, precision) as engine:
        engine.summarize([text], **options)
        return time.perf_counter() - start


def startup_seconds(peers: list[str], text: str, precision: str, options: dict[str, Any]) -> Table:
    """Ours runs twice: first it builds the kernels and compiles, then it reuses both."""
    with tempfile.TemporaryDirectory() as cache:
        first, second = (_command_line(text, precision, options, cache) for _ in range(2))
    table = {name: {"start to summary s": _peer(name, text, precision, options)} for name in peers}
    return table | {"jaxbart": {"start to summary s": second, "the same, first ever run s": first}}
