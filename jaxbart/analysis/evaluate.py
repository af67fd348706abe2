"""Run a model over labelled rows, and measure it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxbart.analysis import metrics
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.files.records import Record
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.classify import Classifier
from jaxbart.tasks.direction import choose_direction
from jaxbart.tasks.documents import generation_task
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.score import Scorer
from jaxbart.tasks.task import Task, configured

# Wraps the outcomes of a stage, given its name, to show progress.
Watch = Callable[[Iterable[Any], str], Iterable[Any]]


_FITTING = {
    "language": ["rouge", "bleu", "perplexity", "accuracy", "squad"],
    "classifier": ["accuracy"],
    "span": ["squad", "accuracy", "rouge", "bleu"],
}


def chosen_metrics(runtime: Runtime, asked: Sequence[str], long: str | None = None) -> list[str]:
    """Those `asked` for, if they fit the model and `long`; by default the usual ones that do."""
    runtime.require_head("evaluate", "language", "classifier", "span")
    config, fitting = runtime.config, _FITTING[runtime.config.head]
    for name in set(asked) - set(fitting):
        raise JaxbartError(f"This model cannot be measured by {name}; use {' or '.join(fitting)}.")
    if config.head != "language":
        return list(asked) or fitting[:1]
    if not config.has_encoder:
        return list(asked) or ["perplexity"]
    if long == "chunk" and "perplexity" in asked:
        raise JaxbartError(
            "A target's perplexity needs its whole source at once; use --long truncate, or leave "
            "out --metric perplexity."
        )
    return list(asked) or fitting[: 2 if long == "chunk" else 3]


@dataclass(frozen=True)
class Evaluation:
    """A record's last value is its reference, unless that is its only one."""

    runtime: Runtime
    records: Sequence[Record]
    options: dict[str, Any]
    watch: Watch

    def measure(self, names: Sequence[str]) -> dict[str, Any]:
        options = dict(self.options)
        languages = [options.pop(f"{side}_language", None) for side in ("source", "target")]
        if any(languages):
            runtime, options, _ = choose_direction(
                self.runtime, languages[0], languages[1], options
            )
            return replace(self, runtime=runtime, options=options).measure(names)
        # Scoring is quick and checks the references too, so it goes before any generating.
        scored = {"perplexity": self._perplexity()} if "perplexity" in names else {}
        found = {}
        if compared := [name for name in names if name != "perplexity"]:
            references = metrics.references_of(self.records, are_answers="squad" in names)
            if self.runtime.config.labels:
                references = [
                    self._labels(*row) for row in zip(self.records, references, strict=True)
                ]
            found = metrics.compare(compared, self._outputs(), references)
        return found | scored

    def _labels(self, record: Record, given: list[str]) -> list[str]:
        with blamed_on(record.place):
            return [metrics.known_label(label, self.runtime.config.labels) for label in given]

    def _outputs(self) -> list[str]:
        runtime, head = self.runtime, self.runtime.config.head
        inputs = [x.values[:2] if len(x.values) > 2 else x.text for x in self.records]
        if head == "classifier":
            classifier = configured(Classifier, runtime, self.options)
            return [x.label for x in self._run(classifier, inputs, "Classifying")]
        if head == "span":
            answerer = configured(Answerer, runtime, self.options)
            return [x.answer for x in self._run(answerer, inputs, "Answering")]
        return [
            x.text.strip()
            for x in self._run(generation_task(runtime, **self.options), inputs, "Generating")
        ]

    def _perplexity(self) -> float:
        """Of the first reference given its source, or of a text, which may be of any length."""
        inputs: list[Any] = [record.text for record in self.records]
        if len(self.records[0].values) > 1:
            references = metrics.references_of(self.records, are_answers=False)
            inputs = [(text, golds[0]) for text, golds in zip(inputs, references, strict=True)]
        long = self.options.get("long", "error" if self.runtime.config.has_encoder else "chunk")
        settings = {name: x for name, x in self.options.items() if name in ("task", "batch_size")}
        scored = self._run(Scorer(self.runtime, long=long, **settings), inputs, "Scoring")
        return math.exp(-sum(x.score for x in scored) / max(sum(len(x.tokens) for x in scored), 1))

    def _run(self, task: Task[Any, Any], inputs: Sequence[Any], stage: str) -> list[Any]:
        items = [task.prepare(x, row.place) for x, row in zip(inputs, self.records, strict=True)]
        return list(self.watch(task.run(items), stage))
