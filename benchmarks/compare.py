"""jaxbart beside transformers, CTranslate2 and an earlier release, taking turns on some articles.

python -m benchmarks.compare [--data cnn.jsonl]
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from benchmarks.articles import MODEL, add_article_arguments, chosen_articles, positive
from benchmarks.engines import (
    ROUNDS,
    Engine,
    Reply,
    add_release_arguments,
    chosen_release,
    loaded,
    take_turns,
)
from benchmarks.limits import Limits, measure_limits
from benchmarks.machine import THREADS, describe_cpu
from benchmarks.quality import agreement
from benchmarks.report import Table, report
from benchmarks.startup import startup_seconds
from jaxbart.hub.checkpoint import require_tokenizer
from jaxbart.hub.locate import locate
from jaxbart.hub.settings import read_settings
from jaxbart.tokenize.tokenizer_files import read_tokenizer

PEERS = ["transformers", "ctranslate2"]
WIDE = "jaxbart, 32-bit weights"
OPENING = ", up to the first token"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_article_arguments(parser, count=16)
    parser.add_argument("--precision", default="float32", choices=["float32", "int8"])
    parser.add_argument("--num-beams", type=positive, default=4)
    parser.add_argument("--batch-size", type=positive, default=1)
    parser.add_argument("--replicas", type=positive, default=1, help="of CTranslate2")
    add_release_arguments(parser)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument(
        "--wide", action="store_true", help="also run as if the weights did not fit float16"
    )
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    parser.add_argument("--no-startup", action="store_true", help="skip timing fresh processes")
    arguments = parser.parse_args()
    if arguments.precision == "int8" and "transformers" in arguments.peers:
        parser.error("transformers has no int8 on a CPU; add --peers ctranslate2")
    if arguments.precision == "int8" and arguments.wide:
        parser.error("--wide is for float32")
    if THREADS % arguments.replicas:
        parser.error(f"--replicas must divide the {THREADS} threads")
    return arguments


def first_token(engine: Engine, texts: list[str], beams: int, batch_size: int) -> Reply:
    """The encoder and one step."""
    # Ending at the forced first token keeps the shapes, and so the programs, of a full run.
    stop = {"eos_token_id": 0} if engine.name == "jaxbart" else {"max_length": 2}
    return engine.summarize(texts, batch_size, num_beams=beams, min_length=0, **stop)


def figures(warm_up: Reply, rounds: list[Reply], openings: list[Reply]) -> dict[str, Any]:
    last, seconds = rounds[-1], statistics.median(reply.seconds for reply in rounds)
    articles, later_tokens = len(last.outputs), last.tokens - len(last.outputs)
    found = {
        "version": last.version,
        "tokens/s": last.tokens / seconds,
        "articles/s": articles / seconds,
        "seconds by round": [reply.seconds for reply in rounds],
        "tokens per summary": last.tokens / articles,
        "compile s": sum(reply.compile_seconds for reply in (warm_up, *rounds)),
        "peak memory GB": last.peak_memory_bytes / 1e9,
    }
    if openings:
        opening = statistics.median(reply.warm_seconds for reply in openings)
        found["encoder and first step s"] = opening / articles
        found["later steps, ms per token"] = 1e3 * (seconds - opening) / later_tokens
    return found


def entrants(arguments: argparse.Namespace) -> dict[str, Callable[[], Engine]]:
    ours = partial(Engine, "jaxbart", MODEL, arguments.precision)
    starters: dict[str, Callable[[], Engine]] = {"jaxbart": ours}
    if arguments.wide:
        starters[WIDE] = partial(ours, wide=True)
    if release := chosen_release(arguments):
        starters["release"] = partial(ours, release=release)
    for name in arguments.peers:
        extra = {"replicas": arguments.replicas} if name == "ctranslate2" else {}
        starters[name] = partial(Engine, name, MODEL, arguments.precision, **extra)
    return starters


def measure(texts: list[str], arguments: argparse.Namespace) -> Table:
    beams, batch = arguments.num_beams, arguments.batch_size
    with loaded(entrants(arguments)) as engines:
        warm_ups = {name: first_token(x, texts, beams, batch) for name, x in engines.items()}
        runs: dict[str, Callable[[list[str]], Reply]] = {}
        for name, engine in engines.items():
            runs[name] = partial(engine.summarize, batch_size=batch, num_beams=beams)
            if name in ("jaxbart", WIDE):
                runs[name + OPENING] = partial(first_token, engine, beams=beams, batch_size=batch)
        turns = take_turns(runs, [texts] * arguments.rounds)

    table = {x: figures(warm_ups[x], turns[x], turns.get(x + OPENING, [])) for x in engines}
    for name, column in table.items():
        column["jaxbart's speed-up"] = table["jaxbart"]["tokens/s"] / column["tokens/s"]
        if WIDE in table and name not in ("jaxbart", WIDE):
            column["the same with 32-bit weights"] = table[WIDE]["tokens/s"] / column["tokens/s"]
        if "transformers" in table:
            column |= agreement(turns[name][-1].outputs, turns["transformers"][-1].outputs)
    return table


def add_shares(table: Table, limits: Limits, texts: list[str], precision: str, batch: int) -> None:
    """How near jaxbart comes to the machine's limits. Drafts can take a step past 100%."""
    folder = locate(MODEL, None)
    config, tokenizer = read_settings(folder).config, require_tokenizer(read_tokenizer(folder))
    lengths = [min(len(tokenizer.encode(x)), config.max_position_embeddings) for x in texts]
    for name, weight_bytes in (("jaxbart", 1 if precision == "int8" else 2), (WIDE, 4)):
        if column := table.get(name):
            token = column["later steps, ms per token"] / 1e3
            encoder = column["encoder and first step s"] - token
            least_encoder = limits.encoder_seconds(config, lengths, precision)
            least_token = limits.token_seconds(config, lengths, weight_bytes, batch)
            column["encoder, % of the arithmetic limit"] = 100 * least_encoder / encoder
            column["steps, % of the memory limit"] = 100 * least_token / token


def main() -> None:
    arguments = parse_arguments()
    precision, (texts, description) = arguments.precision, chosen_articles(arguments)
    facts: dict[str, Any] = {
        "machine": describe_cpu(),
        "jax": jax.__version__,
        "model": f"{MODEL}, {precision}, {arguments.num_beams} beam(s)",
        "input": f"{description}, {arguments.batch_size} at a time",
    }
    table = measure(texts, arguments)
    if limits := measure_limits():
        facts |= limits.facts()
        add_shares(table, limits, texts, precision, min(arguments.batch_size, len(texts)))
    if not arguments.no_startup:
        options = {"num_beams": arguments.num_beams}
        startup = startup_seconds(arguments.peers, texts[0], precision, options)
        table = {name: column | startup.get(name, {}) for name, column in table.items()}
    report("compare", facts, table)


if __name__ == "__main__":
    main()
