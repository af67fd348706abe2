"""Label a text or a pair: with the model's own labels, or zero-shot with any."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
from jaxtyping import Array

from jaxbart.engine.examples import Batch, Example
from jaxbart.errors import JaxbartError, is_integer, is_list_of, require
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import Transformer, summary_position
from jaxbart.tasks.base.arguments import TEMPLATE, ClassifyArguments, with_defaults
from jaxbart.tasks.base.passes import run_passes
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import (
    checked_pair,
    excess_to_cut,
    fitted,
    ids_of,
    source_parts,
)
from jaxbart.tokenize.tokenizer import Wrapped


@dataclass(frozen=True, kw_only=True)
class Classification:
    """The result of `Model.classify`.

    Attributes:
        label: the label with the highest score.
        scores: each label's probability, or a regression's value, highest first.
        logits: the scores before the softmax or sigmoid, in the same order.
    """

    label: str
    scores: dict[str, float]
    logits: dict[str, float]


class Classifier:
    """Zero-shot, each label becomes a hypothesis that the text may entail (Yin et al. 2019)."""

    def __init__(self, runtime: Runtime, **given: Unpack[ClassifyArguments]) -> None:
        self._runtime, self._settings = runtime, with_defaults(ClassifyArguments, given)
        runtime.require_head("classify", "classifier")
        labels, multi_label = self._settings["labels"], self._settings["multi_label"]
        template = TEMPLATE if self._settings["template"] is None else self._settings["template"]
        self._labels, self._hypotheses = runtime.config.labels, list[list[int]]()
        if labels is not None:
            are_names = is_list_of(labels, lambda x: isinstance(x, str) and bool(x.strip()))
            require(are_names and len(labels) > 0, "labels", labels, "a list of names")
            require(
                isinstance(template, str) and "{}" in template, "template", template, "text with {}"
            )
            self._labels = tuple(dict.fromkeys(labels))
            texts = (template.replace("{}", label) for label in self._labels)
            self._hypotheses = [ids_of(runtime, text, "A label") for text in texts]
            self._entails, self._contradicts = _inference_labels(runtime.config.labels)
        elif template != TEMPLATE:
            raise JaxbartError("template is for zero-shot labels; give labels too.")
        trained_for = runtime.settings.problem_type if labels is None else None
        self._is_regression = trained_for == "regression" and not multi_label
        is_multi_label = multi_label or trained_for == "multi_label_classification"
        self._each_on_its_own = is_multi_label or len(self._labels) == 1

    def prepare(self, input: Any, name: str) -> list[Example]:
        runtime = self._runtime
        if self._hypotheses:
            wrapped = self._with_each_hypothesis(
                ids_of(runtime, input, name, self._settings["long"]), name
            )
        elif is_list_of(input, is_integer):
            [ids] = source_parts(runtime, input, name, self._settings["long"])
            wrapped = [Wrapped(ids, [0] * len(ids), 0)]
        else:
            texts = [input] if isinstance(input, str) else checked_pair(input, name, "two texts")
            parts = [ids_of(runtime, text, name, self._settings["long"]) for text in texts]
            wrapped = [fitted(runtime, name, self._settings["long"], *parts)]
        return [runtime.settings.example_of(self._without_padding(tokens)) for tokens in wrapped]

    def run(self, items: Iterable[list[Example]]) -> Iterator[Classification]:
        def at_summary(logits: np.ndarray) -> np.ndarray:
            return logits[summary_position(self._runtime.config, len(logits))].copy()

        found = run_passes(
            self._runtime, _label_logits, items, list, self._settings["batch_size"], at_summary
        )
        for _, rows in found:
            logits = rows[0]
            if self._hypotheses:
                against = np.stack(rows)[:, self._contradicts] if self._each_on_its_own else 0
                logits = np.stack(rows)[:, self._entails] - against
            order = np.argsort(-logits, kind="stable")
            ranked = [self._labels[index] for index in order]
            yield Classification(
                label=ranked[0],
                scores=dict(zip(ranked, self._scores(logits)[order].tolist(), strict=True)),
                logits=dict(zip(ranked, logits[order].tolist(), strict=True)),
            )

    def _with_each_hypothesis(self, ids: list[int], name: str) -> list[Wrapped]:
        """The text is cut once, so that every label is judged on the same tokens."""
        runtime, cuts_start = self._runtime, self._runtime.tokenizer.cuts_start
        limit = runtime.tokenizer.text_limit(runtime.window, 2) - max(map(len, self._hypotheses))
        if limit < 1:
            raise JaxbartError("A label fills the model's maximum length; shorten it.")
        excess_to_cut(
            len(ids), limit, name, self._settings["long"], "first" if cuts_start else "last"
        )
        kept = ids[-limit:] if cuts_start else ids[:limit]
        return [
            fitted(runtime, name, self._settings["long"], kept, other) for other in self._hypotheses
        ]

    def _without_padding(self, tokens: Wrapped) -> Wrapped:
        """GPT-2 is read at its last token that is not padding, which is often its EOS."""
        ids, padding = list(tokens.ids), self._runtime.settings.options.get("pad_token_id")
        while not self._runtime.config.has_encoder and len(ids) > 1 and ids[-1] == padding:
            ids.pop()
        return tokens._replace(ids=ids)

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        if self._is_regression:
            return logits
        total = np.logaddexp(logits, 0) if self._each_on_its_own else np.logaddexp.reduce(logits)
        return np.exp(logits - total)


def _inference_labels(labels: Sequence[str]) -> tuple[int, int]:
    """The index of the entailment label, and that of its opposite."""
    entails = [i for i, x in enumerate(labels) if x.lower().startswith("entail")]
    opposes = [i for i, x in enumerate(labels) if x.lower().startswith(("contra", "not_entail"))]
    if not (entails and opposes):
        raise JaxbartError(
            f"This model's labels ({', '.join(labels)[:80]}) are not entailment and contradiction, "
            "so it cannot take others; leave out labels, or use facebook/bart-large-mnli."
        )
    return entails[0], opposes[0]


def _label_logits(model: Transformer, hidden: Array, batch: Batch, context: Context) -> Array:
    """Logits are computed only for the token that stands for each example."""
    tokens = batch.last
    lengths = tokens.sees(tokens).dense(hidden.shape[1], hidden.shape[1]).sum(-1)
    is_summary = tokens.present & (tokens.positions == summary_position(model.config, lengths))
    return model.logits(model.pool(hidden, tokens), replace(context, token_mask=is_summary))
