"""A run's metrics: written as JSONL, TensorBoard events and a plot, and read back."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from jaxbart.storage import cannot_write, whole_or_absent
from jaxbart.training.recipe import Recipe

Metrics = dict[str, Any]

# What the trainer itself logs. Any other name in a step's line is the user's.
STEP_METRICS = (
    *("step", "loss", "grad_norm", "labels", "tokens", "learning_rate", "seconds", "samples"),
    *("tokens_per_second", "arithmetic_share", "signal", "custom_loss"),
)
_SCORES = ("accuracy", "f1", "exact_match", "bleu", "rouge", "mrr", "recall_at_", "wer")


def own_names(lines: Iterable[Metrics]) -> list[str]:
    """The names of the auxiliary losses, and of the metrics of a user's loss."""
    names = dict.fromkeys(name for line in lines for name in line)
    return [x for x in names if x not in STEP_METRICS and not x.startswith("valid_")]


def validation_name(name: str) -> str:
    """The name of a user's metric in validation, which must not hide a built-in score."""
    return f"valid_custom_{name}" if name.startswith(_SCORES) else f"valid_{name}"


def read_metrics(folder: Path) -> Iterator[Metrics]:
    """A line that a killed run left half written ends the file."""
    with suppress(FileNotFoundError, ValueError), open(folder / "metrics.jsonl", "rb") as file:
        yield from map(json.loads, file)


def read_validations(folder: Path) -> list[Metrics]:
    return [metrics for metrics in read_metrics(folder) if "valid_loss" in metrics]


def curve(lines: Iterable[Metrics], name: str) -> tuple[list[int], list[float]]:
    """The steps that have this metric, and its values."""
    having = [line for line in lines if name in line]
    return [line["step"] for line in having], [line[name] for line in having]


def score_name(recipe: Recipe) -> str:
    """The key of the metrics that the recipe's `metric` names."""
    writes = recipe.task in ("seq2seq", "span", "chat", "reward") and recipe.objective is None
    if recipe.metric == "accuracy" and writes:
        return "valid_exact_match"
    if recipe.metric == "accuracy" and recipe.task == "embed":
        return "valid_recall_at_1"
    return f"valid_{recipe.metric}"


def best_of(recipe: Recipe, validations: Iterable[Metrics]) -> Metrics | None:
    """The best validation. On a tie, it is the earliest."""
    sign = -1 if recipe.metric in ("loss", "custom_loss", "wer") else 1
    return max(validations, key=lambda metrics: sign * metrics[score_name(recipe)], default=None)


def is_out_of_patience(recipe: Recipe, validations: Sequence[Metrics], extended_at: int) -> bool:
    """A run that was extended has its full patience again."""
    best = best_of(recipe, validations)
    if not (recipe.patience and best):
        return False
    since = max(best["step"], extended_at)
    return sum(metrics["step"] > since for metrics in validations) >= recipe.patience


def latest_steps(recipe: Recipe, steps: Sequence[int]) -> list[int]:
    """The last `keep` checkpoints. One that a signal caused counts only while it is the newest."""
    regular = [step for step in steps[:-1] if step % recipe.checkpoint_every == 0]
    return [*regular, *steps[-1:]][-recipe.keep :]


def best_step(recipe: Recipe, steps: Sequence[int], validations: Iterable[Metrics]) -> int:
    """The best of the checkpoints at `steps`. If none was validated, it is the last."""
    best = best_of(recipe, (metrics for metrics in validations if metrics["step"] in steps))
    return best["step"] if best else steps[-1]


class Logs:
    def __init__(self, folder: Path, last_step: int) -> None:
        """Resume after `last_step`. Later lines are for steps that will now be run again."""
        from tensorboardX.event_file_writer import EventsWriter  # Late, since they are slow.
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._folder, self._path = folder, folder / "metrics.jsonl"
        with whole_or_absent(self._path) as partial, open(partial, "w") as file:
            for metrics in read_metrics(folder):
                if metrics["step"] <= last_step:
                    print(json.dumps(metrics), file=file)
        (folder / "tensorboard").mkdir(exist_ok=True)
        # Not `SummaryWriter`, whose thread would report a full disk with a traceback.
        self._events = EventsWriter(str(folder / "tensorboard" / "events"))
        self._events.write_event(Event(step=last_step + 1, session_log=SessionLog(status="START")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # `write` has reported it.
            self._events.close()

    def write(self, metrics: Metrics) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        figures = {name: x for name, x in metrics.items() if isinstance(x, float)}
        values = [Summary.Value(tag=name, simple_value=x) for name, x in figures.items()]
        try:
            with open(self._path, "a") as file:
                print(json.dumps(metrics), file=file)
            event = Event(
                wall_time=time.time(), step=metrics["step"], summary=Summary(value=values)
            )
            self._events.write_event(event)
            self._events.flush()
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def plot(self) -> None:
        from matplotlib.figure import Figure

        lines = list(read_metrics(self._folder))
        names = ["loss", *own_names(lines)]
        figure = Figure(figsize=(6, 3.4 * len(names)), layout="constrained")
        for axes, name in zip(figure.subplots(len(names), squeeze=False).flat, names, strict=True):
            axes.plot(*curve(lines, name), linewidth=0.6, label="training")
            for key in dict.fromkeys(key for line in lines for key in line):
                measure, _, part = key.partition("/")
                if measure == validation_name(name):
                    axes.plot(*curve(lines, key), "o-", label=f"validation {part}")
            axes.set(xlabel="step", ylabel=name.replace("$", r"\$"))
            axes.legend()
        with whole_or_absent(self._folder / "loss.png") as partial:
            figure.savefig(partial, format="png", dpi=90)
