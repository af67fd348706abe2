"""Fine-tune t5-small on SciTLDR, then go on for equal times with more of that, DPO and GRPO.

python -m experiments.post_training DATA_FOLDER
"""

import statistics
import time
from pathlib import Path
from typing import Any

import jaxbart
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report
from experiments.commands import evaluate, parser_for, read_rows, train, write_rows
from jaxbart.analysis.metrics import rouge_of_one
from jaxbart.training.run.folder import Run
from jaxbart.training.run.history import read_metrics

TRIAL_STEPS, NEW_TOKENS = 10, 40
DECODING: dict[str, Any] = {"task": "fine-tuned", "long": "truncate", "max_new_tokens": NEW_TOKENS}


def seconds_of_a_step(folder: Path) -> float:
    """The median, which leaves out compiling."""
    return statistics.median(x["tokens"] / x["tokens_per_second"] for x in read_metrics(folder))


def train_for(seconds: float, run: Run, **flags: Any) -> dict[str, Any]:
    """Time a few steps, then extend the run to as many as fit."""
    if not run.prepared.exists() or run.recipe().steps == TRIAL_STEPS:
        train("post_training", run.folder, steps=TRIAL_STEPS, **flags)
        steps = max(round(seconds / seconds_of_a_step(run.folder)), TRIAL_STEPS)
    else:
        steps = run.recipe().steps
    train("post_training", run.folder, steps=steps, **flags)
    return {"steps": steps, "seconds": steps * seconds_of_a_step(run.folder)}


def write_pairs(model: Path, rows: list[dict[str, Any]], path: Path) -> None:
    """The best and the worst of four samples, by ROUGE. Each row notes how long they all took."""
    loaded, began = jaxbart.load(model), time.perf_counter()
    sampling: dict[str, Any] = {"do_sample": True, "num_return_sequences": 4, "seed": 0}
    results = loaded.generate([x["source"] for x in rows], **DECODING, **sampling)
    pairs = []
    for row, result in zip(rows, results, strict=True):
        texts = [x.text for x in (result, *result.alternatives) if x.text.strip()]
        ranked = sorted((rouge_of_one(text, [row["target"]]), text) for text in texts)
        if ranked and ranked[0][0] < ranked[-1][0]:
            pairs.append(
                {"source": row["source"], "chosen": ranked[-1][1], "rejected": ranked[0][1]}
            )
    write_rows(path, [x | {"seconds": time.perf_counter() - began} for x in pairs])


def main() -> None:
    parser = parser_for(__doc__, "post_training")
    parser.add_argument("--minutes", type=float, default=3, help="of steps, in each of four runs")
    arguments = parser.parse_args()
    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    seconds, data = 60 * arguments.minutes, arguments.data / "scitldr.train.jsonl"
    runs = {name: Run(out / name) for name in ("fine-tuned", "more", "DPO", "GRPO")}
    first = runs["fine-tuned"].model
    spent = [train_for(seconds, runs["fine-tuned"], train=data, learning_rate=1e-3)]

    again: dict[str, Any] = {"model": first, "seed": 1}
    spent.append(train_for(seconds, runs["more"], train=data, learning_rate=5e-4, **again))
    if not (pairs := out / "pairs.jsonl").exists():
        write_pairs(first, read_rows(data, "source", "target")[: round(1.5 * seconds)], pairs)
    sampling = read_rows(pairs, "seconds")[-1]["seconds"]
    again |= {"learning_rate": 1e-4}
    spent.append(
        train_for(seconds - sampling, runs["DPO"], task="preference", train=pairs, **again)
    )
    spent[-1]["seconds"] += sampling
    again |= {"task": "reward", "reward": "rouge", "max_new_tokens": NEW_TOKENS}
    spent.append(train_for(seconds, runs["GRPO"], train=data, **again))

    test, table = arguments.data / "scitldr.test.jsonl", Table()
    for (name, run), facts in zip(runs.items(), spent, strict=True):
        scores = evaluate(test, model=run.model, metric="rouge", target_field="targets", **DECODING)
        table[name] = facts | scores
    report("post_training", {"machine": describe_cpu()}, table, as_rows=True)


if __name__ == "__main__":
    main()
