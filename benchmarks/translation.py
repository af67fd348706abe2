"""Is a document translated as well as its lines are, one by one?

python -m benchmarks.translation --data multi30k.test2016.jsonl
"""

import argparse

import sacrebleu

import jaxbart
from benchmarks.articles import positive, read_field
from benchmarks.report import Table, report

_SENTENCES_PER_PARAGRAPH = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help='JSONL rows with the keys "en" and "de"')
    parser.add_argument("--lines", type=positive, default=200)
    parser.add_argument("--model", default="google-t5/t5-small")
    arguments = parser.parse_args()
    sources, targets = (read_field(arguments.data, x, arguments.lines) for x in ("en", "de"))
    model = jaxbart.load(arguments.model)
    alone = [x.text for x in model.generate(sources, task="translation_en_to_de")]
    table: Table = {"one by one": _quality(alone, targets, alone)}
    for name, size in {"a line each": 1, "in paragraphs": _SENTENCES_PER_PARAGRAPH}.items():
        [result] = model.translate("\n".join(_joined(sources, size)), target_language="de")
        lines = result.text.split("\n")
        table[f"one document, {name}"] = _quality(
            lines, _joined(targets, size), _joined(alone, size)
        )
        table[f"one document, {name}"]["sentences found"] = len(result.parts)
    report("translation", {"model": arguments.model, "lines": arguments.lines}, table)


def _joined(lines: list[str], size: int) -> list[str]:
    return [" ".join(lines[start : start + size]) for start in range(0, len(lines), size)]


def _quality(lines: list[str], targets: list[str], alone: list[str]) -> dict[str, float]:
    return {
        "BLEU": sacrebleu.corpus_bleu(lines, [targets]).score,
        "BLEU of these lines, translated one by one": sacrebleu.corpus_bleu(alone, [targets]).score,
        "lines that are not empty": sum(map(bool, lines)),
        "lines that equal those": sum(a == b for a, b in zip(lines, alone, strict=True)),
    }


if __name__ == "__main__":
    main()
