"""A small run, with dropout on, that the tests of the loop share."""

import json
import signal

from jaxbart.training import Recipe
from jaxbart.training.trainer import Trainer
from tests.support import reference, write_rows

TEXTS = reference("families/families.json")["texts"]
SIZES = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
}
SETTINGS = {
    "preset": "transformer-tiny",
    "steps": 10,
    "checkpoint_every": 2,
    "keep": 2,
    "batch_tokens": 200,
    "learning_rate": 0.02,
}


def signalling_at(step, take_step=Trainer.step):
    """A `Trainer.step` that gets SIGTERM while that step is under way."""

    def take_and_signal(trainer, pending):
        found = take_step(trainer, pending)
        if trainer.done == step:
            signal.raise_signal(signal.SIGTERM)
        return found

    return take_and_signal


def rows_in(folder):
    if (folder / "rows.jsonl").exists():  # Another process may be reading it.
        return folder / "rows.jsonl"
    rows = [
        {"source": text, "target": " ".join(text.split()[: index + 1])}
        for index, text in enumerate(TEXTS)
    ]
    return write_rows(folder / "rows.jsonl", rows)


def recipe(folder, **changes):
    rows = rows_in(folder)
    return Recipe(
        **{"train": rows, "valid": rows, "out": folder / "run", "architecture": SIZES}
        | SETTINGS
        | changes
    )


def command(folder):
    """The same recipe, as the arguments of `python`."""
    lines = [f"{name} = {json.dumps(value)}" for name, value in SETTINGS.items()]
    lines += ["[architecture]", *(f"{name} = {size}" for name, size in SIZES.items())]
    (folder / "run.toml").write_text("\r\n".join(lines), "utf-8-sig")
    rows = rows_in(folder)
    return [
        "-m",
        "jaxbart",
        "train",
        folder / "run.toml",
        "--train",
        rows,
        "--valid",
        rows,
        "--out",
        folder / "run",
    ]


def metrics(folder, name="loss"):
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[name] for line in lines if name in line}
