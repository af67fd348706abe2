"""How alike summaries are: to each other, and to those that people wrote."""

import statistics

from rouge_score.rouge_scorer import RougeScorer

from benchmarks.workers.protocol import Output
from jaxbart.analysis import metrics

_ROUGES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeLsum": "ROUGE-Lsum"}


def rouge(outputs: list[Output], highlights: list[str]) -> dict[str, float]:
    found = metrics.rouge([output["text"] for output in outputs], [[x] for x in highlights])
    return {title: found[name] for name, title in _ROUGES.items()}


def rouge_l(outputs: list[Output], references: list[Output]) -> list[float]:
    scorer = RougeScorer(["rougeL"])
    pairs = zip(references, outputs, strict=True)
    return [100 * scorer.score(a["text"], b["text"])["rougeL"].fmeasure for a, b in pairs]


def agreement(outputs: list[Output], references: list[Output]) -> dict[str, float | None]:
    """The share of identical outputs, and the mean ROUGE-L of the others."""
    same = [a["tokens"] == b["tokens"] for a, b in zip(outputs, references, strict=True)]
    others = [x for x, equal in zip(rouge_l(outputs, references), same, strict=True) if not equal]
    return {
        "identical share": statistics.mean(map(float, same)),
        "ROUGE-L of others": statistics.mean(others) if others else None,
    }
