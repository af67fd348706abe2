"""A run's metrics.jsonl, read back: which checkpoint is the best, and whether to go on."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxbart.training.recipe import Recipe

Metrics = dict[str, Any]


def read_metrics(folder: Path) -> Iterator[Metrics]:
    """A line that a killed run left half written ends the file."""
    with suppress(FileNotFoundError, ValueError), open(folder / "metrics.jsonl", "rb") as file:
        yield from map(json.loads, file)


def read_validations(folder: Path) -> list[Metrics]:
    return [metrics for metrics in read_metrics(folder) if "valid_loss" in metrics]


def score_name(recipe: Recipe) -> str:
    """The key of the metrics that the recipe's `metric` names."""
    if recipe.metric == "accuracy" and recipe.task in ("seq2seq", "span"):
        return "valid_exact_match"
    return f"valid_{recipe.metric}"


def best_of(recipe: Recipe, validations: Iterable[Metrics]) -> Metrics | None:
    """Of equals, the earliest."""
    sign = -1 if recipe.metric == "loss" else 1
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
    """Of the checkpoints at `steps`. If none was validated, it is the last."""
    best = best_of(recipe, (metrics for metrics in validations if metrics["step"] in steps))
    return best["step"] if best else steps[-1]
