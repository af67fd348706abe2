"""Measures of a model's outputs on the validation data, for the recipe's `metric`."""

import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxbart.analysis import metrics
from jaxbart.analysis.evaluate import retrieval_scores
from jaxbart.engine.examples import IGNORED
from jaxbart.errors import TruncationWarning
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.training.objectives import Objective
from jaxbart.training.run.history import Metrics

_SAMPLES, _SAMPLE_LENGTH = 3, 300


def measure_texts(objective: Objective, weights: Any) -> Metrics:
    """Score answers, retrieval, or targets generated with the model's own decoding defaults."""
    recipe = objective.recipe
    runtime = Runtime(Checkpoint(weights, objective.settings, objective.tokenizer))
    records = list(objective.records(recipe, recipe.valid))
    if recipe.task == "embed":
        with warnings.catch_warnings(action="ignore", category=TruncationWarning):
            found = retrieval_scores(runtime, records, {"long": "truncate"})
        return {f"valid_{name}": x for name, x in found.items()}
    answered = list(objective.outputs(runtime, records))
    records, outputs = [x for x, _ in answered], [x.strip() for _, x in answered]
    references = metrics.references_of(records, are_answers=objective.head == "span")
    if recipe.metric == "rouge":
        found = metrics.rouge(outputs, references)
        found["rouge"] = metrics.mean_rouge(found)
    else:
        name = recipe.metric if recipe.metric in ("bleu", "wer") else "squad"
        found = metrics.compare([name], outputs, references)
    samples = [
        {"source": record.text[:_SAMPLE_LENGTH], "output": output, "reference": wanted[0]}
        for record, output, wanted in zip(records[:_SAMPLES], outputs, references, strict=False)
    ]
    scores = {f"valid_{name}": x for name, x in found.items() if isinstance(x, float)}
    return scores | {"samples": samples}


def label_f1(names: Sequence[str], is_tagging: bool, batches: Iterable[Any]) -> float:
    """Out of 100: the mean over classes, or over all labels of a multi-label text, or entities.

    Each batch has its tokens' `labels`, the `predicted` ones, and the `examples` that they are in.
    """
    agreed, totals = Counter[Any](), Counter[Any]()
    wanted: set[Any]  # Of tuples, each led by the class that it is counted under.
    found: set[Any]
    for labels, predicted, examples in batches:
        if labels.ndim > examples.ndim:
            marked = ~np.isnan(labels[..., 0])
            wanted, found = (
                {(None, *x) for x in np.argwhere(y[marked])} for y in (labels, predicted)
            )
        else:
            marked = labels != IGNORED
            texts = list(zip(np.nonzero(marked)[0], examples[marked], strict=True))
            wanted, found = (
                _entities([names[x] for x in y[marked]], texts)
                if is_tagging
                else {(x, place) for place, x in enumerate(y[marked])}
                for y in (labels, predicted)
            )
        agreed.update(group for group, *_ in wanted & found)
        totals.update(group for group, *_ in [*wanted, *found])
    return 100 * statistics.fmean([2 * agreed[x] / totals[x] for x in totals] or [1])


def _entities(tags: Sequence[str], texts: Sequence[Any]) -> set[tuple[Any, ...]]:
    """Runs of B- and I- tags, as CoNLL's scorer reads them. Any other tag but O is one word."""
    entities: list[list[Any]] = []
    for place, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[:2] in ("B-", "I-", "E-", "S-") else ("S", tag)
        follows = bool(entities) and entities[-1][1:3] == [texts[place], kind]
        if prefix in "IE" and follows and entities[-1][-1] == place - 1:
            entities[-1][-1] = place
        elif tag != "O":
            entities.append([None, texts[place], kind, place, place])
    return set(map(tuple, entities))
