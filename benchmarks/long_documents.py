"""Does the time to summarise a document grow in step with its length?

python -m benchmarks.long_documents [--data cnn.jsonl]
"""

import argparse
import time
from typing import get_args

import jaxbart
from benchmarks.articles import MODEL, add_article_arguments, chosen_articles, positive
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report
from jaxbart.config import Precision

WARM_UP_WORDS, WORDS = 5_000, (10_000, 100_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_article_arguments(parser, count=300)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--num-beams", type=positive, default=4)
    parser.add_argument("--precision", default="float32", choices=get_args(Precision))
    arguments = parser.parse_args()
    texts, description = chosen_articles(arguments)
    words, table = " ".join(texts).split(), Table()
    if len(words) < max(WORDS):
        parser.error(f"the articles have only {len(words):,} words; raise --articles")
    model = jaxbart.load(arguments.model, precision=arguments.precision)
    model.summarize(" ".join(words[-WARM_UP_WORDS:]), num_beams=arguments.num_beams)
    for count in WORDS:
        start = time.perf_counter()
        [summary] = model.summarize(" ".join(words[:count]), num_beams=arguments.num_beams)
        seconds = time.perf_counter() - start
        table[f"{count:,} words"] = {
            "parts": len(summary.parts),
            "seconds": seconds,
            "seconds per 1,000 words": 1000 * seconds / count,
            "words in the summary": len(summary.text.split()),
        }
    setting = f"{arguments.model}, {arguments.precision}, {arguments.num_beams} beam(s)"
    facts = {"machine": describe_cpu(), "model": setting, "input": description}
    report("long_documents", facts, table)


if __name__ == "__main__":
    main()
