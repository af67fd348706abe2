"""Do published checkpoints of every family give the answers of transformers?

python -m experiments.families DATA_FOLDER
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxbart
from benchmarks import peers
from benchmarks.articles import EXAMPLE
from benchmarks.peers import ROOT
from benchmarks.report import Table, report
from experiments.commands import read_rows
from jaxbart.analysis import metrics
from jaxbart.tasks.answer import best_answer
from jaxbart.tasks.base.arguments import AnswerArguments, with_defaults
from jaxbart.tokenize.spans import STRIDE, WINDOW

MNLI, SQUAD = "facebook/bart-large-mnli", "distilbert/distilbert-base-cased-distilled-squad"
MODELS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    SQUAD,
    MNLI,
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
TEXTS = [
    "summarize: " + EXAMPLE.read_text()[:900],
    "translate English to German: Naïve cafés open at 9.",
]
DECODINGS: list[Any] = [
    {"max_new_tokens": 24},
    {"max_new_tokens": 24, "num_beams": 4, "no_repeat_ngram_size": 2},
]
TOLERANCE = 1e-3


def from_peer(function: str, model: str, **arguments: Any) -> Any:
    request = json.dumps({"model": model, **arguments})

    def ask() -> Any:
        command = [str(peers.interpreter()), "-m", "experiments.peer", function]
        return json.loads(subprocess.check_output(command, input=request, text=True, cwd=ROOT))

    return peers.remembered([function, request], ask)


def compare_model(name: str) -> dict[str, Any]:
    expected = from_peer("forward", name, texts=TEXTS, decodings=DECODINGS)
    model = jaxbart.load(name)
    same = [model.tokenize(text) == x["ids"] for text, x in zip(TEXTS, expected, strict=True)]
    for index, options in enumerate(DECODINGS if model.config.head == "language" else []):
        results = zip(model.generate(TEXTS, **options), expected, strict=True)
        same += [ours.tokens == theirs["generated"][index] for ours, theirs in results]
    ids, theirs = np.array(expected[0]["ids"]), np.array(expected[0]["logits"])
    inputs = [ids, np.array([2 if name == MNLI else 0, *ids[:-1]])][: len(model.config.sides)]
    logits = np.asarray(jax.jit(lambda module: module(*inputs))(model.module))
    difference = abs(logits[..., :: 97 if logits.shape[-1] > 97 else 1] - theirs).max()
    return {
        "largest difference of logits": f"{difference:.1e}",
        "agrees": all(same) and bool(difference < TOLERANCE),
    }


def compare_mnli(rows: list[dict[str, Any]]) -> dict[str, Any]:
    pairs = [(row["premise"], row["hypothesis"]) for row in rows]
    ours = [x.label for x in jaxbart.load(MNLI).classify(pairs)]
    return _scores(
        "accuracy", ours, from_peer("labels", MNLI, pairs=pairs), [[x["label"]] for x in rows]
    )


def compare_squad(rows: list[dict[str, Any]]) -> dict[str, Any]:
    pairs = [(row["question"], row["context"]) for row in rows]
    readings = from_peer("readings", SQUAD, pairs=pairs, window=WINDOW, stride=STRIDE)
    theirs = [
        best_answer(
            context,
            [(np.array(x), offsets) for x, offsets in windows],
            with_defaults(AnswerArguments, {})["max_answer_length"],
        ).answer
        for (_, context), windows in zip(pairs, readings, strict=True)
    ]
    ours = [x.answer for x in jaxbart.load(SQUAD).answer(pairs)]
    return _scores("squad", ours, theirs, [row["answers"]["text"] for row in rows])


def _scores(
    metric: str, ours: list[str], theirs: list[str], references: list[list[str]]
) -> dict[str, Any]:
    a, b = (metrics.compare([metric], outputs, references) for outputs in (ours, theirs))
    identical = f"{sum(x == y for x, y in zip(ours, theirs, strict=True))} of {len(ours)}"
    return {f"{name}, ours and theirs": [a[name], b[name]] for name in a} | {
        "identical": identical,
        "agrees": a == b,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data files")
    data = parser.parse_args().data
    mnli = read_rows(data / "mnli.jsonl", "premise", "hypothesis", "label")[:500]
    squad = read_rows(data / "squad.jsonl", "question", "context", "answers")
    table: Table = {}
    for name in MODELS:
        table[name] = compare_model(name)
        print(name, table[name], file=sys.stderr)
    table["MNLI"], table["SQuAD"] = compare_mnli(mnli), compare_squad(squad)
    report("families", {}, table)
    if differing := [name for name, column in table.items() if not column["agrees"]]:
        sys.exit(f"Different from transformers: {', '.join(differing)}")


if __name__ == "__main__":
    main()
