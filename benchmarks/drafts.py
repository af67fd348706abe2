"""What drafts gain on summaries, and what they cost on output that copies nothing.

python -m benchmarks.drafts [--data cnn.jsonl]
"""

import argparse
import statistics
from functools import partial
from typing import Any

from benchmarks.articles import MODEL, add_article_arguments, chosen_articles
from benchmarks.engines import ROUNDS, Engine, take_turns
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report

GREEDY = {"num_beams": 1}
# Words of the source still occur and so start drafts, but every draft is wrong.
NO_COPYING = GREEDY | {"encoder_no_repeat_ngram_size": 2}
# The cases in which drafts are on by default.
CASES: list[tuple[str, str, bool, dict[str, dict[str, int]]]] = [
    ("float32", "float32", False, {"greedy": GREEDY, "greedy, no copying": NO_COPYING}),
    ("int8", "int8", False, {"greedy": GREEDY, "greedy, no copying": NO_COPYING}),
    (
        "float32 in 32 bits",
        "float32",
        True,
        {"beam 4": {}, "beam 4, no copying": NO_COPYING | {"num_beams": 4}},
    ),
]


def speed_up(engine: Engine, texts: list[str], options: dict[str, Any]) -> float:
    """From text in to text out. On and off alternate by article, and its median round counts."""
    runs = {x: partial(engine.summarize, drafts=x == "on", **options) for x in ("off", "on")}
    turns = [take_turns(runs, [[text]] * ROUNDS) for text in texts]
    off, on = (
        sum(statistics.median(reply.warm_seconds for reply in turn[name]) for turn in turns)
        for name in runs
    )
    return off / on


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_article_arguments(parser, count=4)
    texts, description = chosen_articles(parser.parse_args())
    table: Table = {}
    for title, precision, wide, decodings in CASES:
        with Engine("jaxbart", MODEL, precision, wide=wide) as engine:
            table[title] = {name: speed_up(engine, texts, x) for name, x in decodings.items()}
    facts = {"machine": describe_cpu(), "input": description, "figures": "speed, on over off"}
    report("drafts", facts, table)


if __name__ == "__main__":
    main()
