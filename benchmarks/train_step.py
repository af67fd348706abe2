"""bart-base's train step beside PyTorch: float32, dropout on, clipping and AdamW, the same batches.

python -m benchmarks.train_step
"""

import argparse
import statistics
from functools import partial

import numpy as np

from benchmarks.articles import positive
from benchmarks.engines import ROUNDS, Engine, loaded, take_turns
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report

MODEL = "facebook/bart-base"
# What `jaxbart train` asks of glibc for itself.
REUSE_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}
ENTRANTS = {
    "jaxbart": ("jaxbart", {}),
    "transformers": ("transformers", {}),
    "transformers, reusing memory": ("transformers", REUSE_MEMORY),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 4, "source-length": 256, "target-length": 64, "steps": 2}.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    lengths = (arguments.source_length, arguments.target_length)
    batches = [
        [random.integers(4, 50000, (arguments.rows, length)).tolist() for length in lengths]
        for _ in range(arguments.steps)
    ]
    starters = {
        title: partial(Engine, name, MODEL, "float32", job="train", environment=variables)
        for title, (name, variables) in ENTRANTS.items()
    }
    with loaded(starters) as engines:
        runs = {title: engine.summarize for title, engine in engines.items()}
        take_turns(runs, [batches[:1]])  # To warm up.
        turns = take_turns(runs, [batches] * ROUNDS)
    seconds = {
        x: statistics.median(turn.seconds for turn in turns[x]) / len(batches) for x in turns
    }
    table: Table = {
        title: {
            "seconds per step": seconds[title],
            "by round": [reply.seconds / len(batches) for reply in replies],
            "jaxbart's speed-up": seconds[title] / seconds["jaxbart"],
            "peak memory GB": replies[-1].peak_memory_bytes / 1e9,
            "last loss": replies[-1].outputs[-1]["loss"],
        }
        for title, replies in turns.items()
    }
    report(
        "train_step", {"machine": describe_cpu(), "batch": f"{arguments.rows} x {lengths}"}, table
    )


if __name__ == "__main__":
    main()
