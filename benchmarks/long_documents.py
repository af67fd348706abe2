"""Does the time to summarise a document grow in step with its length?

python -m benchmarks.long_documents [--data cnn.jsonl]
"""

import argparse
import time

import jaxbart
from benchmarks.articles import MODEL, add_article_arguments, chosen_articles
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report

WARM_UP_WORDS, WORDS = 5_000, (10_000, 100_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_article_arguments(parser, count=300)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--num-beams", type=int, default=4)
    arguments = parser.parse_args()
    texts, description = chosen_articles(arguments)
    words, model, table = " ".join(texts).split(), jaxbart.load(arguments.model), Table()
    if len(words) < max(WORDS):
        parser.error(f"the articles have only {len(words):,} words; raise --articles")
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
    facts = {"machine": describe_cpu(), "model": arguments.model, "input": description}
    report("long_documents", facts, table)


if __name__ == "__main__":
    main()
