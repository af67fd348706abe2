"""Train the original Transformer on Multi30k, English to German, and score test2016 once.

python -m experiments.multi30k DATA_FOLDER
"""

from functools import partial

from benchmarks.machine import describe_cpu
from benchmarks.report import report
from experiments.commands import evaluate, folders, train

LENGTH_PENALTIES = (1.0, 1.5)


def main() -> None:
    data, out = folders(__doc__, "multi30k")
    valid = data / "multi30k.val.jsonl"
    model, minutes = train("multi30k", out, train=data / "multi30k.train.jsonl", valid=valid)
    bleu = partial(
        evaluate, model=model, metric="bleu", source_field="en", target_field="de", batch_size=16
    )
    on_valid = {x: bleu(valid, length_penalty=x)["bleu"] for x in LENGTH_PENALTIES}
    best = max(on_valid, key=on_valid.__getitem__)
    test = bleu(data / "multi30k.test2016.jsonl", length_penalty=best)
    facts = {"machine": describe_cpu(), "minutes": minutes, "signature": test["bleu_signature"]}
    figures = {f"validation, length_penalty {x}": score for x, score in on_valid.items()}
    report("multi30k", facts, {"BLEU": figures | {f"test, length_penalty {best}": test["bleu"]}})


if __name__ == "__main__":
    main()
