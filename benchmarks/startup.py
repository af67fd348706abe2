"""Seconds from process start to the first summary, with the checkpoint already downloaded."""

import os
import statistics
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
    start = time.perf_counter()
    subprocess.run(
        [*command, f"--precision={precision}"],
        input=text.encode(),
        capture_output=True,
        check=True,
        env=os.environ | CPU_ONLY | {"JAXBART_CACHE": cache},
    )
    return time.perf_counter() - start


def _peer(name: str, text: str, precision: str, options: dict[str, Any]) -> float:
    start = time.perf_counter()
    with Engine(name, MODEL, precision) as engine:
        engine.summarize([text], **options)
        return time.perf_counter() - start


def startup_seconds(
    names: list[str], text: str, precision: str, options: dict[str, Any], rounds: int
) -> Table:
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as cache:
        first_run = _command_line(text, precision, options, cache)
        for name in names * rounds:
            seconds[name].append(
                _command_line(text, precision, options, cache)
                if name == "jaxbart"
                else _peer(name, text, precision, options)
            )
    table = {name: {"start to summary s": statistics.median(seconds[name])} for name in names}
    table["jaxbart"]["the same, first ever run s"] = first_run
    return table
