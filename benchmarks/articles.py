"""The texts that benchmarks run on, and how alike two summaries are."""

import itertools
import random
import statistics
import sys
from pathlib import Path

from rouge_score.rouge_scorer import RougeScorer

from benchmarks.workers.protocol import Output
from jaxbart import JaxbartError
from jaxbart.text.records import read_records

MODEL = "facebook/bart-large-cnn"
EXAMPLE = Path(__file__).parent.parent / "examples" / "article.txt"


def read_field(path: str, field: str, count: int) -> list[str]:
    try:
        texts = [record.text for record in itertools.islice(read_records(path, field), count)]
    except JaxbartError as error:
        sys.exit(f"error: {error}")
    if len(texts) < count:
        sys.exit(f"error: {path} has only {len(texts)} rows; lower --articles.")
    return texts


def synthetic_articles(count: int) -> list[str]:
    """The example article's sentences, drawn at random into texts of news length."""
    sentences = EXAMPLE.read_text().replace("\n\n", " ").strip(".\n").split(". ")
    draw = random.Random(0)
    return [". ".join(draw.choices(sentences, k=draw.randint(10, 36))) + "." for _ in range(count)]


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
