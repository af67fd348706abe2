"""jaxbart beside transformers and CTranslate2: in turn, one article at a time.

python -m benchmarks.compare [--data cnn.jsonl]
"""

import argparse
import statistics
from functools import partial
from typing import Any

import jax

from benchmarks.articles import MODEL, add_article_arguments, chosen_articles, positive
from benchmarks.engines import ROUNDS, Engine, Reply, loaded, take_turns
from benchmarks.machine import describe_cpu, memory_bandwidth
from benchmarks.quality import agreement
from benchmarks.report import Table, report
from benchmarks.startup import startup_seconds
from jaxbart.hub.locate import locate
from jaxbart.hub.settings import read_settings

PEERS = ["transformers", "ctranslate2"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_article_arguments(parser, count=16)
    parser.add_argument("--precision", default="float32", choices=["float32", "int8"])
    parser.add_argument("--num-beams", type=positive, default=4)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument(
        "--wide", action="store_true", help="keep weights that fit float16 exactly in 32 bits"
    )
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    parser.add_argument("--no-startup", action="store_true", help="skip timing fresh processes")
    arguments = parser.parse_args()
    if arguments.precision == "int8" and "transformers" in arguments.peers:
        parser.error("transformers has no int8 on a CPU; add --peers ctranslate2")
    return arguments


def first_token(engine: Engine, texts: list[str], beams: int) -> Reply:
    """The encoder and one step."""
    # Ending at the forced first token keeps the shapes, and so the programs, of a full run.
    stop = {"eos_token_id": 0} if engine.name == "jaxbart" else {"max_length": 2}
    return engine.summarize(texts, num_beams=beams, min_length=0, **stop)


def figures(opening: Reply, rounds: list[Reply]) -> dict[str, Any]:
    last, seconds = rounds[-1], statistics.median(reply.seconds for reply in rounds)
    articles, later_tokens = len(last.outputs), last.tokens - len(last.outputs)
    return {
        "version": last.version,
        "tokens/s": last.tokens / seconds,
        "articles/s": articles / seconds,
        "seconds by round": [reply.seconds for reply in rounds],
        "tokens per summary": last.tokens / articles,
        "encoder and first step s": opening.warm_seconds / articles,
        "later steps, ms per token": 1e3 * (seconds - opening.warm_seconds) / later_tokens,
        "compile s": opening.compile_seconds + sum(reply.compile_seconds for reply in rounds),
        "peak memory GB": last.peak_memory_bytes / 1e9,
    }


def measure(names: list[str], texts: list[str], arguments: argparse.Namespace) -> Table:
    beams = arguments.num_beams
    starters = {name: partial(Engine, name, MODEL, arguments.precision) for name in names}
    starters["jaxbart"] = partial(starters["jaxbart"], wide=arguments.wide)
    with loaded(starters) as engines:
        # This also warms each engine up.
        openings = {name: first_token(engine, texts, beams) for name, engine in engines.items()}
        runs = {name: partial(x.summarize, num_beams=beams) for name, x in engines.items()}
        rounds = take_turns(runs, [texts] * arguments.rounds)

    table = {name: figures(openings[name], rounds[name]) for name in names}
    for name, column in table.items():
        column["jaxbart's speed-up"] = table["jaxbart"]["tokens/s"] / column["tokens/s"]
        if "transformers" in names:
            column |= agreement(rounds[name][-1].outputs, rounds["transformers"][-1].outputs)
    return table


def memory_limit(precision: str) -> dict[str, float]:
    """The least that a step can take: the time to read the weights that it multiplies."""
    config = read_settings(locate(MODEL, None)).config
    per_layer = 6 * config.d_model + 2 * config.decoder_ffn_dim
    weights = config.d_model * (config.decoder_layers * per_layer + config.vocab_size)
    bandwidth = memory_bandwidth()
    size = weights * (1 if precision == "int8" else 4)
    return {
        "memory GB/s": bandwidth / 1e9,
        f"ms to read a step's {precision} weights": 1e3 * size / bandwidth,
    }


def main() -> None:
    arguments = parse_arguments()
    precision, (texts, description) = arguments.precision, chosen_articles(arguments)
    facts = {
        "machine": describe_cpu(),
        "jax": jax.__version__,
        "model": f"{MODEL}, {precision}, {arguments.num_beams} beam(s)",
        "input": description,
        **memory_limit(precision),
    }
    names = ["jaxbart", *arguments.peers]
    table = measure(names, texts, arguments)
    if not arguments.no_startup:
        options = {"num_beams": arguments.num_beams}
        startup = startup_seconds(arguments.peers, texts[0], precision, options)
        table = {name: table[name] | startup[name] for name in names}
    report("compare", facts, table)


if __name__ == "__main__":
    main()
