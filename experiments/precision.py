"""What do bfloat16 and int8 cost in quality, here and in CTranslate2?

python -m experiments.precision cnn.jsonl
"""

import argparse
import re
import statistics

from rouge_score.rouge_scorer import RougeScorer

from benchmarks.articles import MODEL, agreement, read_field, rouge_l
from benchmarks.engines import Engine, peer_outputs
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report
from benchmarks.workers.protocol import Output

BATCH_SIZE = 8
PRECISIONS = {"jaxbart": ["float32", "bfloat16", "int8"], "ctranslate2": ["float32", "int8"]}
ROUGES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeLsum": "ROUGE-Lsum"}


def one_sentence_per_line(text: str) -> str:
    return re.sub(r"([.!?][\"']?) +", "\\1\n", text)


def rouge(outputs: list[Output], highlights: list[str]) -> dict[str, float]:
    scorer = RougeScorer(list(ROUGES), use_stemmer=True)
    scores = [
        scorer.score(one_sentence_per_line(target), one_sentence_per_line(output["text"]))
        for output, target in zip(outputs, highlights, strict=True)
    ]
    return {
        title: 100 * statistics.mean(score[name].fmeasure for score in scores)
        for name, title in ROUGES.items()
    }


def summaries(name: str, precision: str, texts: list[str]) -> list[Output]:
    if name != "jaxbart":
        return peer_outputs(name, MODEL, precision, texts, BATCH_SIZE)
    with Engine(name, MODEL, precision) as engine:
        return engine.summarize(texts, BATCH_SIZE).outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL with `article` and `highlights` fields")
    parser.add_argument("--articles", type=int, default=200)
    arguments = parser.parse_args()
    texts = read_field(arguments.data, "article", arguments.articles)
    highlights = read_field(arguments.data, "highlights", arguments.articles)

    table: Table = {}
    for name, precisions in PRECISIONS.items():
        outputs = {precision: summaries(name, precision, texts) for precision in precisions}
        for precision, found in outputs.items():
            table[f"{name} {precision}"] = {
                **rouge(found, highlights),
                "ROUGE-L to own float32": statistics.mean(rouge_l(found, outputs["float32"])),
                **agreement(found, outputs["float32"]),
            }
    report("precision", {"machine": describe_cpu(), "model": MODEL, "articles": len(texts)}, table)


if __name__ == "__main__":
    main()
