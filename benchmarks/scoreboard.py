"""Race jaxbart against its peers on every workload, from text in to text out.

python -m benchmarks.scoreboard DATA_FOLDER [--only 't5-*'] [--release CHECKOUT]
"""

import argparse
import fnmatch
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.articles import positive
from benchmarks.engines import Engine, EngineOnEachCore, Reply
from benchmarks.machine import THREADS, describe_cpu, stolen_seconds
from benchmarks.report import Table, report
from benchmarks.workers.protocol import Output
from benchmarks.workloads import AMX_WORKLOADS, WORKLOADS, Entrant, Workload
from jaxbart.analysis.metrics import wer
from jaxbart.host import cpu_features

OURS = Entrant("jaxbart", "jaxbart")
FLOOR = Entrant("JAX alone", "jax")


def start(entrant: Entrant, work: Workload, precision: str, **extra: Any) -> Engine:
    settings: dict[str, Any] = {
        "precision": precision,
        "task": work.task,
        **entrant.settings,
        **extra,
    }
    kind = EngineOnEachCore if entrant.is_on_each_core else Engine
    return kind(entrant.worker, work.model, **settings)


def race(
    work: Workload, entrants: list[Entrant], precision: str, inputs: list[Any], rounds: int
) -> dict[str, list[Reply]]:
    """Engines take turns, so that the machine's drift hits all alike."""
    with ExitStack() as stack:
        engines = []
        for entrant in entrants:
            engine = stack.enter_context(start(entrant, work, precision))
            sizes = (1,) if work.is_single else entrant.batch_sizes
            # Only jaxbart has to meet every shape, and only a choice of sizes needs a true trial.
            tried = inputs if entrant.worker == "jaxbart" or len(sizes) > 1 else inputs[:2]
            trials = {size: engine.run(tried, size, **work.options).seconds for size in sizes}
            engines.append((entrant.title, engine, min(trials, key=trials.__getitem__)))
        replies = {entrant.title: list[Reply]() for entrant in entrants}
        for _ in range(rounds):
            for title, engine, size in engines:
                replies[title].append(engine.run(inputs, size, **work.options))
        return replies


def figures(ours: list[Reply], theirs: list[Reply]) -> dict[str, Any]:
    both = (ours, theirs)
    speeds = [statistics.median(x.work / x.seconds for x in replies) for replies in both]
    last = [replies[-1] for replies in both]
    return {
        "speed-up": speeds[0] / speeds[1],
        "per second": speeds,
        "peak GB": [x.peak_memory_bytes / 1e9 for x in last],
        "output length": [x.work / len(x.outputs) for x in last],
        "same outputs": statistics.fmean(map(agree, last[0].outputs, last[1].outputs)),
    }


def agree(ours: Output, theirs: Output) -> bool:
    if "vector" in ours:
        return np.allclose(ours["vector"], theirs["vector"], atol=0.01)
    if "loss" in ours:  # Each drops out other units.
        return np.allclose(ours["loss"], theirs["loss"], rtol=0.1)
    name = "label" if "label" in ours else "text"
    return bool(ours[name].strip() == theirs[name].strip())


def first_results(
    work: Workload, entrants: list[Entrant], precision: str, text: Any, rounds: int
) -> dict[str, list[float]]:
    """Seconds from a new process to its first result: for jaxbart, warm and with an empty cache."""

    def seconds(entrant: Entrant, cache: Path) -> float:
        began = time.perf_counter()
        # An installed package has its bytecode.
        environment = {"JAXBART_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
        with start(entrant, work, precision, environment=environment) as engine:
            engine.run([text], 1, **work.options)
            return time.perf_counter() - began

    def turn(entrant: Entrant, cache: Path) -> list[float]:
        if entrant.worker != "jaxbart":
            return [seconds(entrant, cache)]
        for kept in cache.glob("*/*/"):  # The kernels stay.
            shutil.rmtree(kept)
        cold = seconds(entrant, cache)
        return [seconds(entrant, cache), cold]

    with tempfile.TemporaryDirectory() as cache:
        # The first turn builds the kernels, which a wheel has already, and converts checkpoints.
        _, *turns = ([turn(x, Path(cache)) for x in entrants] for _ in range(1 + rounds))
    by_entrant = zip(entrants, zip(*turns, strict=True), strict=True)
    return {entrant.title: np.median(own, 0).tolist() for entrant, own in by_entrant}


def measure(name: str, work: Workload, arguments: argparse.Namespace) -> Table:
    peers, inputs = [] if arguments.no_peers else list(work.peers), work.inputs(arguments.data)
    if arguments.release:
        peers.append(Entrant("release", "jaxbart", settings={"release": str(arguments.release)}))
    table: Table = {}
    for precision in filter(arguments.precisions.__contains__, work.precisions):
        if arguments.startup:
            times = first_results(
                work, [OURS, *peers, FLOOR], precision, inputs[0], arguments.rounds
            )
            over_floor = times[OURS.title][0] / times[FLOOR.title][0]
            table[f"{name}, {precision}"] = times | {"warm, over the floor": over_floor}
            continue
        stolen, began = stolen_seconds(), time.perf_counter()
        replies = race(work, [OURS, *peers], precision, inputs, arguments.rounds)
        steal = 100 * (stolen_seconds() - stolen) / THREADS / (time.perf_counter() - began)
        for peer in peers or [OURS]:
            row = figures(replies[OURS.title], replies[peer.title]) | {"steal %": steal}
            if work.task == "transcribe":
                heard = ([x["text"] for x in replies[y.title][-1].outputs] for y in (OURS, peer))
                row["word errors %"] = [wer(x, [y[1:] for y in inputs])["wer"] for x in heard]
            table[f"{name}, {precision}, over {peer.title}"] = row
            print(f"{name}, {precision}: {row['speed-up']:.2f} x {peer.title}", file=sys.stderr)
    return table


def main() -> None:
    everything = WORKLOADS | AMX_WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(everything)}")
    parser.add_argument("data", type=Path, help="the folder that `benchmarks.data` makes")
    parser.add_argument("--only", nargs="+", help="patterns for the names of rows")
    parser.add_argument("--precisions", nargs="+", default=["int8", "bfloat16", "float32"])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument(
        "--release", type=lambda x: Path(x).resolve(), help="another checkout to race"
    )
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--startup", action="store_true", help="time new processes instead")
    arguments = parser.parse_args()
    if arguments.release and not (arguments.release / "jaxbart").is_dir():
        parser.error(f"{arguments.release} is no checkout of jaxbart; use `git worktree add`")
    names = list(everything if "amx_int8" in cpu_features() else WORKLOADS)
    if arguments.only:
        names = [x for x in everything if any(fnmatch.fnmatch(x, y) for y in arguments.only)]
    if not names:
        parser.error(f"--only matches none of {', '.join(everything)}")
    table: Table = {}
    for name in names:
        table |= measure(name, everything[name], arguments)
    meaning = "seconds: warm, then with no compile cache" if arguments.startup else "jaxbart, peer"
    report("scoreboard", {"machine": describe_cpu(), "pairs": meaning}, table, as_rows=True)


if __name__ == "__main__":
    main()
