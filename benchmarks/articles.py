"""The texts that benchmarks run on."""

import itertools
import random
import sys
from pathlib import Path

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
