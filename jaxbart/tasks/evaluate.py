"""Run a model over labelled rows, and measure it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxbart.errors import blamed_on
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.classify import Classifier
from jaxbart.tasks.generation import Generation
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.score import Scorer
from jaxbart.tasks.task import Task
from jaxbart.text import metrics
from jaxbart.text.records import Record

# Wraps the outcomes of a stage, given its name, to show progress.
Watch = Callable[[Iterable[Any], str], Iterable[Any]]


def default_metrics(runtime: Runtime) -> list[str]:
    runtime.require_head("evaluate", "language", "classifier", "span")
    if runtime.config.head != "language":
        return ["accuracy" if runtime.config.head == "classifier" else "squad"]
    return ["rouge", "bleu", "perplexity"] if runtime.config.has_encoder else ["perplexity"]


def evaluate(
    runtime: Runtime,
    records: Sequence[Record],
    names: Sequence[str],
    options: dict[str, Any],
    watch: Watch,
) -> dict[str, Any]:
    """A record's last value is its reference, unless that is its only one."""

    def outcomes(task: Task[Any, Any], stage: str, input_of: Callable[[Any], Any]) -> list[Any]:
        items = [task.prepare(input_of(record.values), record.place) for record in records]
        return list(watch(task.run(items), stage))

    def chosen(*wanted: str) -> dict[str, Any]:
        return {name: options[name] for name in wanted if name in options}

    def inputs(values: Sequence[Any]) -> Any:
        return values[0] if len(values) <= 2 else values[:2]

    compared = [name for name in names if name != "perplexity"]
    references = (
        metrics.references_of(records, "squad" in names) if len(records[0].values) > 1 else []
    )
    found: dict[str, Any] = {}
    if compared and runtime.config.head == "classifier":
        classifier = Classifier(runtime, **chosen("long", "batch_size"))
        labels = runtime.config.labels
        for record, gold in zip(records, references, strict=True):
            with blamed_on(record.place):
                gold[:] = [metrics.known_label(label, labels) for label in gold]
        found = metrics.compare(
            compared, [x.label for x in outcomes(classifier, "Classifying", inputs)], references
        )
    elif compared and runtime.config.head == "span":
        answers = outcomes(Answerer(runtime, **chosen("batch_size")), "Answering", inputs)
        found = metrics.compare(compared, [x.answer for x in answers], references)
    elif compared:
        results = outcomes(Generation(runtime, **options), "Generating", inputs)
        found = metrics.compare(compared, [x.text.strip() for x in results], references)
    if "perplexity" in names:
        # An encoder cannot score in parts, while a decoder needs them for a long text.
        long = options.get("long", "error") if runtime.config.has_encoder else "chunk"
        scorer = Scorer(
            runtime,
            long="error" if long == "chunk" and runtime.config.has_encoder else long,
            **chosen("task"),
        )
        golds = iter(references)
        scored = outcomes(
            scorer, "Scoring", lambda x: (x[0], next(golds)[0]) if references else x[0]
        )
        tokens = max(sum(len(x.tokens) for x in scored), 1)
        found["perplexity"] = math.exp(-sum(x.score for x in scored) / tokens)
    return found
