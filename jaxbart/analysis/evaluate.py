"""Run a model over labelled rows, and measure it."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbart.analysis import metrics
from jaxbart.errors import JaxbartError, blamed_on, require
from jaxbart.files.audio import beside
from jaxbart.files.classes import NamedClass, find_label
from jaxbart.files.records import ReadOptions, Record
from jaxbart.files.rows import Field, InputFormat, field_or_default
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.task import Task
from jaxbart.tasks.classify import Classifier
from jaxbart.tasks.embed import Embedder
from jaxbart.tasks.generating.dispatch import generation_task
from jaxbart.tasks.score import Scorer
from jaxbart.tasks.transcribe import Transcriber
from jaxbart.tasks.translating.direction import choose_direction

if TYPE_CHECKING:
    from jaxbart.model import Model

# Wraps the outcomes of a stage, given its name and their number, to show progress.
Watch = Callable[[Iterable[Any], str, int], Iterable[Any]]
FilePath = str | os.PathLike[str]

# For each head: the default source, pair and target fields, which are those of `train`.
_FIELDS = {"classifier": ("text", None, "label"), "span": ("question", "context", "answers")}
_FITTING = {
    "language": ["rouge", "bleu", "perplexity", "accuracy", "squad", "wer"],
    "classifier": ["accuracy"],
    "span": ["squad", "accuracy", "rouge", "bleu"],
}


def evaluate(
    model: "Model | FilePath | None",
    files: FilePath | Sequence[FilePath],
    *,
    metric: str | Sequence[str] = (),
    source_field: str | None = None,
    pair_field: str | None = None,
    target_field: str | None = None,
    prediction_field: str | None = None,
    input_format: InputFormat | None = None,
    encoding: str | None = None,
    lines: bool = False,
    special_tokens: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Measure a model on labelled rows, as `jaxbart evaluate` does. Returns what that prints.

    Args:
        model: a `Model`, or a Hub name or folder. With `prediction_field` it is None.
        files: one or several files or folders.
        metric: any of "rouge", "bleu", "perplexity", "accuracy", "squad", "retrieval" and
            "wer". By default, the usual ones for the model's head.
        source_field: the field that holds the input, as for training.
        pair_field: the field that holds a second input, such as a question's context.
        target_field: the field that holds the reference or the label.
        prediction_field: measure the outputs in this field, and run no model.
        input_format: read the files in this format, whatever their names.
        encoding: of the files; by default Unicode.
        lines: each line of the files is a text of its own.
        special_tokens: read a literal `</s>` or the like as that token, and not as text.
        **options: those of the model's task, such as `num_beams`, `long` and `batch_size`.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("rows.jsonl").write_text('{"target": "the mill", "output": "the mill"}')
        >>> evaluate(None, "rows.jsonl", metric="rouge", prediction_field="output")["rouge1"]
        100.0
    """
    paths = [os.fspath(x) for x in ([files] if isinstance(files, str | os.PathLike) else files)]
    require(bool(paths), "files", files, "at least one file")
    names = [metric] if isinstance(metric, str) else list(metric)
    metrics.check_request(names, model is not None, prediction_field)
    reading = ReadOptions(input_format=input_format, encoding=encoding, lines=lines)
    if model is None:
        for name in options:
            raise JaxbartError(f"{name} is for running a model; leave it out.")
        return metrics.measure_predictions(
            paths, reading, names, prediction_field or "", target_field
        )
    is_name = isinstance(model, str | os.PathLike)
    require(is_name or hasattr(model, "_runtime"), "model", model, "a Model, a name or a folder")
    runtime = Runtime.load(model, "float32", None) if is_name else model._runtime  # type: ignore[arg-type, union-attr]
    runtime = runtime.with_special_tokens() if special_tokens else runtime
    fields = (source_field, pair_field, target_field)
    return measure_model(runtime, paths, reading, names, fields, options)


def _unwatched(outcomes: Iterable[Any], stage: str, count: int) -> Iterable[Any]:
    return outcomes


def measure_model(
    runtime: Runtime,
    files: Sequence[str],
    reading: ReadOptions,
    asked: Sequence[str],
    named_fields: tuple[str | None, str | None, str | None],
    options: dict[str, Any],
    watch: Watch = _unwatched,
) -> dict[str, Any]:
    """`named_fields` are the user's names, if any, for the source, the pair and the target."""
    if runtime.config.source_features:
        return _measure_speech(runtime, files, reading, asked, named_fields, options, watch)
    names = chosen_metrics(runtime, asked, options.get("long"))
    is_retrieval = names == ["retrieval"]
    defaults = _FIELDS.get("" if is_retrieval else runtime.config.head, ("source", None, "target"))
    source, pair, target = (x or default for x, default in zip(named_fields, defaults, strict=True))
    if not runtime.config.has_encoder and names == ["perplexity"] and not named_fields[2]:
        fields = [field_or_default(named_fields[0], "text", "--source-field")]
    else:
        require(not (is_retrieval and pair), "--pair-field", pair, "left out for retrieval")
        fields = [
            Field(x, flag) for x, flag in ((source, "--source-field"), (pair, "--pair-field")) if x
        ]
        fields += [Field(target or "", "--target-field", is_text=is_retrieval)]
    records = metrics.read_all(files, fields, reading)
    if is_retrieval:
        return {"rows": len(records)} | retrieval_scores(runtime, records, options, watch)
    return {"rows": len(records)} | Evaluation(runtime, records, options, watch).measure(names)


def _measure_speech(
    runtime: Runtime,
    files: Sequence[str],
    reading: ReadOptions,
    asked: Sequence[str],
    named_fields: tuple[str | None, str | None, str | None],
    options: dict[str, Any],
    watch: Watch,
) -> dict[str, Any]:
    source, pair, target = named_fields
    require(pair is None, "--pair-field", pair, "left out for speech")
    for name in {"perplexity", "retrieval"} & set(asked):
        raise JaxbartError(f"This model cannot be measured by {name}; use wer.")
    settings: Any = {"language" if x == "source_language" else x: y for x, y in options.items()}
    task, records, recordings = Transcriber(runtime, **settings), [], []
    fields = (
        Field(source or "audio", "--source-field"),
        Field(target or "text", "--target-field", False),
    )
    for path in files:
        for record in metrics.read_all([path], fields, reading):
            with blamed_on(record.place):
                recordings.append(task.prepare(beside(path, record.text), record.place))
            records.append(record)
    references = metrics.references_of(records, are_answers=False)
    texts = [x.text for x in watch(task.run(recordings), "Transcribing", len(records))]
    return {"rows": len(records)} | metrics.compare(asked or ["wer"], texts, references)


def retrieval_scores(
    runtime: Runtime, records: Sequence[Record], options: dict[str, Any], watch: Watch = _unwatched
) -> dict[str, float]:
    """Each distinct source searches all the distinct targets, by cosine similarity."""
    settings: Any = options | {"normalize": True}
    embedder = Embedder(runtime, **settings)

    def embedded(field: int, stage: str) -> tuple[np.ndarray, dict[str, int]]:
        places = {record.values[field]: record.place for record in records}
        items = [embedder.prepare(text, place) for text, place in places.items()]
        vectors = np.stack(list(watch(embedder.run(items), stage, len(items))))
        return vectors, {text: number for number, text in enumerate(places)}

    queries, query_numbers = embedded(0, "Embedding sources")
    documents, document_numbers = embedded(1, "Embedding targets")
    relevant: list[list[int]] = [[] for _ in queries]
    for source, target in (record.values for record in records):
        relevant[query_numbers[source]].append(document_numbers[target])
    return metrics.retrieval(queries, documents, relevant)


def chosen_metrics(runtime: Runtime, asked: Sequence[str], long: str | None = None) -> list[str]:
    """Those `asked` for, if they fit the model and `long`; by default the usual ones that do."""
    if "retrieval" in asked or (not asked and runtime.config.head == "none"):
        require(set(asked) <= {"retrieval"}, "--metric", asked, "retrieval alone, or only others")
        if runtime.config.head in ("classifier", "span", "tokens"):
            raise JaxbartError(
                "retrieval compares vectors, and this model was trained to give labels or scores; "
                "use an embedder such as sentence-transformers/all-MiniLM-L6-v2, or rank with a "
                "cross-encoder through classify."
            )
        return ["retrieval"]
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
                references = _as_model_labels(self.records, references, self.runtime.config.labels)
            found = metrics.compare(compared, self._outputs(), references)
        return found | scored

    def _outputs(self) -> list[str]:
        runtime, head = self.runtime, self.runtime.config.head
        inputs = [x.values[:2] if len(x.values) > 2 else x.text for x in self.records]
        if head == "classifier":
            classifier = Classifier(runtime, **self.options)
            return [x.label for x in self._run(classifier, inputs, "Classifying")]
        if head == "span":
            answerer = Answerer(runtime, **self.options)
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
        return list(self.watch(task.run(items), stage, len(items)))


def _as_model_labels(
    records: Sequence[Record], references: list[list[str]], labels: Sequence[str]
) -> list[list[str]]:
    """Each reference as one of the model's `labels`. A bare number counts in the model's order."""
    named = {str(x): x.number for given in references for x in given if isinstance(x, NamedClass)}
    matched = _match_classes(named, labels)
    found = []
    for record, given in zip(records, references, strict=True):
        with blamed_on(record.place):
            found.append([matched.get(x) or metrics.known_label(x, labels) for x in given])
    return found


def _match_classes(classes: Mapping[str, int], labels: Sequence[str]) -> dict[str, str]:
    """The model's label for each of a file's classes. Numbers count only if it has no names."""

    def by_name(name: str) -> str | None:
        longer = [x for x in labels if len(name) > 2 and x.casefold().startswith(name.casefold())]
        return find_label(name, labels) or (longer[0] if len(longer) == 1 else None)  # As "neg".

    def by_number(name: str) -> str | None:
        return next((x for x in labels if x.removeprefix("LABEL_") == str(classes[name])), None)

    for match in (by_name, by_number):
        matched = {name: label for name in classes if (label := match(name))}
        if len(set(matched.values())) == len(classes):
            return matched
    raise JaxbartError(
        f"The file's classes are {', '.join(sorted(classes)):.200}, and the model's are "
        f"{', '.join(labels):.200}; give them the same names, in the file or in id2label in the "
        "model's config.json."
    )
