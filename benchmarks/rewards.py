"""A step of GRPO on SmolLM2 in float32, beside TRL's: sample, reward, and update all weights.

python -m benchmarks.rewards DATA_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.articles import positive, read_field
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report
from benchmarks.workloads import REUSE_MEMORY
from jaxbart import training
from jaxbart.allocator import reuse_freed_memory
from jaxbart.hub.checkpoint import read_checkpoint, require_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, PROMPTS_IN_ALL = 8, 8
# The file, its field, the request, the prompts of a step, and the most tokens of an answer.
WORKLOADS = {
    "stories": ("multi30k.test2016.jsonl", "en", "Write a story about this: {}", 2, 64),
    "summaries": ("scitldr.test.jsonl", "source", "Summarise this abstract: {:.700}", 1, 32),
}


def short(texts: list[str], _: list[Any]) -> list[int]:
    return [-len(text) for text in texts]


def race(rows: list[Any], prompts: int, **settings: Any) -> list[list[float]]:
    """For each step: our seconds and mean length of an answer, and then TRL's."""
    tokenizer = require_tokenizer(read_checkpoint(MODEL).tokenizer)
    length = np.mean([len(tokenizer.chat_ids(x["prompt"])) for x in rows])
    tokens = round(prompts * (length + SAMPLES * settings["max_new_tokens"]))
    asked = json.dumps(
        settings | {"rows": rows, "prompts": prompts, "steps": settings["steps"] - 1}
    )
    peer = subprocess.Popen(
        [peers.interpreter(), "-m", "benchmarks.workers.reward_trl", asked],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=peers.ROOT,
        env=os.environ | REUSE_MEMORY,
    )
    turns = []

    def after_our_step(line: dict[str, Any]) -> None:
        assert peer.stdout
        if line["step"] == settings["steps"]:  # Its checkpoint is being written.
            return
        assert round(line["labels"] / line["answer_length"]) == prompts * SAMPLES
        print(file=peer.stdin, flush=True)
        ours = [line["tokens"] / line["tokens_per_second"], line["answer_length"]]
        turns.append(ours + json.loads(peer.stdout.readline()))
        print(turns[-1], file=sys.stderr)

    with peer, tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        settings |= {"task": "reward", "reward": short, "batch_tokens": tokens, "train": data}
        training.train(training.Recipe(out=f"{folder}/run", **settings), after_our_step)
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=positive, default=3)
    arguments = parser.parse_args()
    reuse_freed_memory()
    table: Table = {}
    for title in arguments.only:
        file, field, request, prompts, tokens = WORKLOADS[title]
        texts = read_field(str(arguments.data / file), field, PROMPTS_IN_ALL)
        rows = [{"prompt": [{"role": "user", "content": request.format(x)}]} for x in texts]
        settings: dict[str, Any] = {"model": MODEL, "learning_rate": 1e-6}
        settings |= {"num_generations": SAMPLES, "max_new_tokens": tokens}
        _, *turns = race(rows, prompts, steps=2 + arguments.rounds, **settings)
        ours, our_tokens, theirs, their_tokens = np.median(turns, 0).tolist()
        table[title] = {"jaxbart, s": ours, "TRL, s": theirs, "ratio": theirs / ours}
        table[title] |= {"tokens of our answers": our_tokens, "of TRL's": their_tokens}
    report("rewards", {"machine": describe_cpu()}, table, as_rows=True)


if __name__ == "__main__":
    main()
