"""jaxbart beside transformers and CTranslate2: the same articles, settings and threads, in turn.

python -m benchmarks.compare [--data cnn.jsonl]
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax

from benchmarks.articles import MODEL, agreement, read_field, synthetic_articles
from benchmarks.engines import Engine, Reply
from benchmarks.machine import THREADS, describe_cpu, memory_bandwidth
from benchmarks.report import Table, report
from benchmarks.startup import startup_seconds
from jaxbart.hub.locate import locate
from jaxbart.hub.settings import read_settings

PEERS = ["transformers", "ctranslate2"]
WARM_UP_ARTICLES = 16


class Setting(NamedTuple):
    batch_size: int
    replicas: int = 1  # CTranslate2 can run a batch per core in place of one batch on all.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="articles as JSONL or CSV; synthetic ones if left out")
    parser.add_argument("--field", default="article")
    parser.add_argument("--articles", type=int, default=16)
    parser.add_argument("--precision", default="float32", choices=["float32", "int8"])
    parser.add_argument("--num-beams", type=int, default=4)
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1], help="each engine gets its best of these"
    )
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-startup", action="store_true", help="skip timing fresh processes")
    arguments = parser.parse_args()
    if min(arguments.articles, arguments.rounds, arguments.num_beams, *arguments.batch_sizes) < 1:
        parser.error("counts must be at least 1")
    if arguments.precision == "int8" and "transformers" in arguments.peers:
        parser.error("transformers has no int8 on a CPU; add --peers ctranslate2")
    return arguments


def start_engine(name: str, precision: str, setting: Setting) -> Engine:
    extra = {"replicas": setting.replicas} if name == "ctranslate2" else {}
    return Engine(name, MODEL, precision, **extra)


def first_token(engine: Engine, texts: list[str], batch_size: int, beams: int) -> Reply:
    """The encoder and one step."""
    # Ending at the forced first token keeps the shapes, and so the programs, of a full run.
    stop = {"eos_token_id": 0} if engine.name == "jaxbart" else {"max_length": 2}
    return engine.summarize(texts, batch_size, num_beams=beams, min_length=0, **stop)


def best_setting(name: str, texts: list[str], arguments: argparse.Namespace) -> Setting:
    """The fastest setting, by a trial on enough articles to fill the largest batch."""
    sizes = arguments.batch_sizes
    settings = [Setting(size) for size in sizes]
    if name == "ctranslate2" and THREADS > 1:
        settings += [Setting(size // THREADS, THREADS) for size in sizes if size >= THREADS]
    if len(settings) == 1:
        return settings[0]

    def trial(setting: Setting) -> float:
        sample, size = texts[: max(sizes)], setting.batch_size
        with start_engine(name, arguments.precision, setting) as engine:
            reply = engine.summarize(sample, size, num_beams=arguments.num_beams)
        speed = count_tokens(reply) / (reply.seconds - reply.compile_seconds)
        print(f"trial of {name}, {setting}: {speed:.1f} tokens/s", file=sys.stderr)
        return speed

    return max(settings, key=trial)


def count_tokens(reply: Reply) -> int:
    return sum(len(output["tokens"]) for output in reply.outputs)


def figures(setting: Setting, opening: Reply, rounds: list[Reply]) -> dict[str, Any]:
    last, seconds = rounds[-1], statistics.median(reply.seconds for reply in rounds)
    articles, tokens = len(last.outputs), count_tokens(last)
    opening_seconds = (opening.seconds - opening.compile_seconds) / len(opening.outputs)
    measured = {
        "version": last.version,
        "batch size": setting.batch_size,
        "replicas": setting.replicas,
        "tokens/s": tokens / seconds,
        "articles/s": articles / seconds,
        "seconds by round": [reply.seconds for reply in rounds],
        "tokens per summary": tokens / articles,
        "compile s": last.compile_seconds,
        "peak memory GB": last.peak_memory_bytes / 1e9,
    }
    if len(opening.outputs) == articles:
        measured["encoder and first step s"] = opening_seconds
        measured["later steps, ms per token"] = (
            1e3 * (seconds - opening_seconds * articles) / (tokens - articles)
        )
    return measured


def take_turns(names: list[str], texts: list[str], arguments: argparse.Namespace) -> Table:
    settings = {name: best_setting(name, texts, arguments) for name in names}
    beams = arguments.num_beams
    openings, rounds = {}, {name: list[Reply]() for name in names}
    with ExitStack() as stack:
        engines = {}
        for name, setting in settings.items():
            engines[name] = stack.enter_context(start_engine(name, arguments.precision, setting))
            before = engines[name].summarize(texts[:1], num_beams=beams).compile_seconds
            opening = first_token(
                engines[name], texts[:WARM_UP_ARTICLES], setting.batch_size, beams
            )
            openings[name] = opening._replace(compile_seconds=opening.compile_seconds - before)
        for name in names * arguments.rounds:
            reply = engines[name].summarize(texts, settings[name].batch_size, num_beams=beams)
            print(f"{name}: {reply.seconds:.1f} s", file=sys.stderr)
            rounds[name].append(reply)

    table = {name: figures(settings[name], openings[name], rounds[name]) for name in names}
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
    return {"memory GB/s": bandwidth / 1e9, "memory limit, ms per step": 1e3 * size / bandwidth}


def main() -> None:
    arguments = parse_arguments()
    count, precision = arguments.articles, arguments.precision
    if arguments.data:
        texts = read_field(arguments.data, arguments.field, count)
    else:
        texts = synthetic_articles(count)
    facts = {
        "machine": describe_cpu(),
        "jax": jax.__version__,
        "model": f"{MODEL}, {precision}, {arguments.num_beams} beam(s)",
        "input": f"{count} {'real' if arguments.data else 'SYNTHETIC'} articles",
        **memory_limit(precision),
    }
    names = ["jaxbart", *arguments.peers]
    table = take_turns(names, texts, arguments)
    if not arguments.no_startup:
        options = {"num_beams": arguments.num_beams}
        startup = startup_seconds(names, texts[0], precision, options, arguments.rounds)
        table = {name: table[name] | startup[name] for name in names}
    report("compare", facts, table)


if __name__ == "__main__":
    main()
