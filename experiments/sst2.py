"""Fine-tune an encoder on SST-2, and score its dev file once.

python -m experiments.sst2 DATA_FOLDER
"""

import random

from benchmarks.machine import describe_cpu
from benchmarks.report import report
from experiments.commands import evaluate, folders, read_rows, train, write_rows

HELD_OUT = 200


def main() -> None:
    data, out = folders(__doc__, "sst2")
    rows = read_rows(data / "sst2.train.jsonl", "sentence", "label")
    random.Random(0).shuffle(rows)
    valid = write_rows(out / "valid.jsonl", rows[:HELD_OUT])
    rest = write_rows(out / "train.jsonl", rows[HELD_OUT:])
    model, minutes = train("sst2", out / "run", train=rest, valid=valid)
    found = evaluate(data / "sst2.dev.jsonl", model=model, source_field="sentence")
    report("sst2", {"machine": describe_cpu(), "minutes": minutes}, {"dev": found})


if __name__ == "__main__":
    main()
