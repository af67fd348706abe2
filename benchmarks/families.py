"""GPT-2, T5 and classification beside transformers and CTranslate2, in float32.

python -m benchmarks.families [--data cnn.jsonl]
"""

import argparse
import statistics
from functools import partial
from typing import Any

from benchmarks.articles import add_article_arguments, chosen_articles
from benchmarks.engines import ROUNDS, Engine, loaded, take_turns
from benchmarks.machine import describe_cpu
from benchmarks.quality import agreement
from benchmarks.report import Table, report
from jaxbart.tokenize.sentences import split_sentences

GREEDY = {"num_beams": 1, "min_new_tokens": 64, "max_new_tokens": 64}
PEERS = ("transformers", "ctranslate2")


def opening(text: str, words: int) -> str:
    return " ".join(text.split()[:words])


def compare(
    model: str, peers: tuple[str, ...], texts: list[str], batch_size: int, **options: Any
) -> dict[str, Any]:
    """A classifier's one label counts as a token."""
    with loaded({x: partial(Engine, x, model, "float32") for x in ("jaxbart", *peers)}) as engines:
        runs = {
            name: partial(engine.summarize, batch_size=batch_size, **options)
            for name, engine in engines.items()
        }
        take_turns(runs, [texts])  # To warm up.
        turns = take_turns(runs, [texts] * ROUNDS)
    speeds = {name: statistics.median(x.tokens / x.seconds for x in turns[name]) for name in turns}
    figures = {f"{name}, per second": speed for name, speed in speeds.items()}
    figures |= {f"speed-up over {name}": speeds["jaxbart"] / speeds[name] for name in peers}
    same = agreement(turns["jaxbart"][-1].outputs, turns["transformers"][-1].outputs)
    return figures | {"identical to transformers": same["identical share"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_article_arguments(parser, count=2)
    texts, description = chosen_articles(parser.parse_args())
    sentences = [x.strip() for text in texts for x in split_sentences(text)[:8]]
    table: Table = {
        "GPT-2": compare(
            "openai-community/gpt2", PEERS, [opening(x, 50) for x in texts], 1, **GREEDY
        ),
        "t5-small": compare(
            "google-t5/t5-small",
            PEERS,
            [f"summarize: {opening(x, 250)}" for x in texts],
            1,
            **GREEDY,
        ),
        "bart-large-mnli": compare("facebook/bart-large-mnli", PEERS[:1], sentences, 8),
    }
    report("families", {"machine": describe_cpu(), "input": description}, table)


if __name__ == "__main__":
    main()
