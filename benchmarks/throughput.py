"""Many articles at each engine's best batch size: speed, and what narrow precisions cost in ROUGE.

python -m benchmarks.throughput --data cnn.jsonl
"""

import argparse
import itertools
import statistics
import sys
from functools import partial
from typing import Any, NamedTuple

from benchmarks.articles import MODEL, positive, read_field
from benchmarks.engines import Engine, Reply, loaded, take_turns
from benchmarks.machine import THREADS, describe_cpu
from benchmarks.quality import rouge, rouge_l
from benchmarks.report import Table, report
from benchmarks.workers.protocol import Output

ARTICLES_PER_TURN = 64
PRECISIONS = ["float32", "int8", "bfloat16"]


class Entrant(NamedTuple):
    name: str
    precision: str
    batch_size: int
    replicas: int = 1  # CTranslate2 can run a batch per core in place of one batch on all.

    def start(self) -> Engine:
        extra: dict[str, Any] = {"replicas": self.replicas} if self.name == "ctranslate2" else {}
        return Engine(self.name, MODEL, self.precision, **extra)


def speed(reply: Reply) -> float:
    return reply.tokens / reply.warm_seconds


def fastest(name: str, precision: str, sizes: list[int], texts: list[str]) -> Entrant:
    """The best setting, by a trial on enough articles to fill the largest batch."""
    entrants = [Entrant(name, precision, size) for size in sizes]
    if name == "ctranslate2" and THREADS > 1:
        entrants += [Entrant(name, precision, x // THREADS, THREADS) for x in sizes if x >= THREADS]

    def trial(entrant: Entrant) -> float:
        with entrant.start() as engine:
            found = speed(engine.summarize(texts[: max(sizes)], entrant.batch_size))
        print(f"trial of {entrant}: {found:.1f} tokens/s", file=sys.stderr)
        return found

    return max(entrants, key=trial) if len(entrants) > 1 else entrants[0]


def measure(entrants: list[Entrant], texts: list[str]) -> dict[Entrant, list[Reply]]:
    with loaded({entrant: entrant.start for entrant in entrants}) as engines:
        runs = {x: partial(engines[x].summarize, batch_size=x.batch_size) for x in entrants}
        return take_turns(runs, itertools.batched(texts, ARTICLES_PER_TURN))


def tabulate(replies: dict[Entrant, list[Reply]], highlights: list[str]) -> Table:
    by_kind = {entrant[:2]: turns for entrant, turns in replies.items()}
    full_turns = max(len(highlights) // ARTICLES_PER_TURN, 1)

    def outputs(name: str, precision: str) -> list[Output]:
        return [output for reply in by_kind[name, precision] for output in reply.outputs]

    table: Table = {}
    for (name, precision, batch_size, replicas), turns in replies.items():
        speeds, found = list(map(speed, turns[:full_turns])), outputs(name, precision)
        ours = map(speed, by_kind["jaxbart", precision])
        table[f"{name} {precision}"] = {
            "batch size": batch_size,
            "replicas": replicas,
            "tokens/s": statistics.median(speeds),
            "tokens/s by turn": speeds,
            "jaxbart's speed-up": statistics.median(
                a / b for a, b in zip(ours, speeds, strict=False)
            ),
            "tokens per summary": sum(reply.tokens for reply in turns) / len(found),
            "peak memory GB by turn": [reply.peak_memory_bytes / 1e9 for reply in turns],
            **rouge(found, highlights),
        }
        if (name, "float32") in by_kind:
            closeness = rouge_l(found, outputs(name, "float32"))
            table[f"{name} {precision}"]["ROUGE-L to own float32"] = statistics.mean(closeness)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="with `article` and `highlights` fields")
    parser.add_argument("--articles", type=positive, default=200)
    parser.add_argument("--batch-sizes", type=positive, nargs="+", default=[8, 16])
    parser.add_argument(
        "--fixed",
        type=positive,
        nargs=3,
        metavar=("OURS", "THEIRS", "REPLICAS"),
        help="skip the trials: the two batch sizes, and CTranslate2's replicas",
    )
    parser.add_argument("--no-peer", action="store_true", help="leave out CTranslate2")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    arguments = parser.parse_args()
    texts = read_field(arguments.data, "article", arguments.articles)
    highlights = read_field(arguments.data, "highlights", arguments.articles)

    def entrant(name: str, precision: str) -> Entrant:
        if not arguments.fixed:
            return fastest(name, precision, arguments.batch_sizes, texts)
        ours, *theirs = arguments.fixed
        return Entrant(name, precision, *([ours] if name == "jaxbart" else theirs))

    entrants = [
        entrant(name, precision)
        for precision in arguments.precisions
        for name in (["jaxbart"] if arguments.no_peer else ["jaxbart", "ctranslate2"])
        if (name, precision) != ("ctranslate2", "bfloat16")  # It has none on a CPU.
    ]
    facts = {"machine": describe_cpu(), "model": MODEL, "articles": len(texts)}
    report("throughput", facts, tabulate(measure(entrants, texts), highlights))


if __name__ == "__main__":
    main()
