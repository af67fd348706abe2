"""The texts that benchmarks run on."""

import argparse
import itertools
import random
import sys
from pathlib import Path

from jaxbart import JaxbartError
from jaxbart.files.records import read_records
from jaxbart.files.rows import Field

MODEL = "facebook/bart-large-cnn"
EXAMPLE = Path(__file__).parent.parent / "examples" / "article.txt"


def read_field(path: str, field: str, count: int) -> list[str]:
    try:
        texts = [
            record.text for record in itertools.islice(read_records(path, Field(field)), count)
        ]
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


def add_article_arguments(parser: argparse.ArgumentParser, count: int) -> None:
    parser.add_argument("--data", help="articles as JSONL or CSV; synthetic ones if left out")
    parser.add_argument("--field", default="article")
    parser.add_argument("--articles", type=positive, default=count)


def chosen_articles(arguments: argparse.Namespace) -> tuple[list[str], str]:
    """The articles, and what to call them in a report."""
    count = arguments.articles
    if arguments.data:
        return read_field(arguments.data, arguments.field, count), f"{count} real articles"
    return synthetic_articles(count), f"{count} SYNTHETIC articles"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
