"""The log-likelihood of a text, or of a target given its source."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.decoding.options import as_ids
from jaxbart.engine.examples import IGNORED, Batch, Example, teacher_forced
from jaxbart.errors import JaxbartError, blamed_on, is_integer, is_list_of, require, require_choice
from jaxbart.layers.context import Context
from jaxbart.layers.tokens import check_ids
from jaxbart.layers.transformer import Transformer
from jaxbart.tasks.base.arguments import ScoreArguments, with_defaults
from jaxbart.tasks.base.passes import run_passes
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import (
    CUT_OR_REFUSE,
    Source,
    checked_text,
    excess_to_cut,
    given_ids,
    ids_of,
    overflowing_sample,
    source_parts,
)
from jaxbart.tasks.translating.direction import with_target_language

_LONGEST_WORD = 200  # Characters of a context that could affect the ids of what follows it.


@dataclass(frozen=True, kw_only=True)
class Likelihood:
    """The result of `Model.score`.

    Attributes:
        tokens: the ids that were scored. A text's very first token has no context, and is not.
        log_probs: the log-probability of each of them.
        score: the sum of `log_probs`.
    """

    tokens: list[int]
    log_probs: list[float]
    score: float


class Scorer:
    def __init__(self, runtime: Runtime, **given: Unpack[ScoreArguments]) -> None:
        self._runtime, self._settings = runtime, with_defaults(ScoreArguments, given)
        runtime.require_head("score", "language")
        self._long, task = self._settings["long"], self._settings["task"]
        if runtime.config.has_encoder:
            require_choice("long", self._long, CUT_OR_REFUSE)
        self._prefix = runtime.source_prefix(task)
        self._target_runtime = runtime
        self._start: int | None = None  # mBART's decoder starts with the target's language.
        languages = given.get("source_language"), given.get("target_language")
        if runtime.optional_tokenizer or any(languages):
            tokenizer = runtime.tokenizer.for_languages(*languages)
            options = runtime.settings.options | runtime.task_settings(task)
            tokenizer = with_target_language(tokenizer, options)
            self._runtime = runtime.with_tokenizer(tokenizer)
            self._target_runtime = runtime.with_tokenizer(runtime.settings.framed(tokenizer.target))
            self._start = tokenizer.target_options.get("decoder_start_token_id")

    def prepare(self, input: Any, name: str) -> list[Example]:
        """A text or a pair of them. Token ids may stand for either, and are used as they are."""
        runtime, long = self._runtime, self._long
        is_single = isinstance(input, str) or is_list_of(input, is_integer)
        if not (is_single or (isinstance(input, list | tuple) and len(input) == 2)):
            raise JaxbartError(f"{name} must be a pair, (source, target), not {input!r:.40}.")
        if not runtime.config.has_encoder:
            if is_single:
                return self._whole_text(input, name)
            return self._continuation(input[0], input[1], name)
        if is_single:
            raise JaxbartError(
                f"{name}: this model scores a target given a source; give both, as a pair or with "
                "--target-field, or use a model such as openai-community/gpt2."
            )
        [source] = source_parts(runtime, input[0], name, long, self._prefix)
        target = self._target(input[1], f"{name}'s target")
        start = runtime.settings.start_token if self._start is None else self._start
        return [teacher_forced(source, target, start)]

    def run(self, items: Iterable[list[Example]]) -> Iterator[Likelihood]:
        for examples, rows in run_passes(
            self._runtime, _log_probs, items, list, self._settings["batch_size"]
        ):
            scored = [
                (label, log_prob)
                for example, row in zip(examples, rows, strict=True)
                for label, log_prob in zip(example["labels"], row.tolist(), strict=False)
                if label != IGNORED
            ]
            log_probs = [log_prob for _, log_prob in scored]
            yield Likelihood(
                tokens=[x for x, _ in scored], log_probs=log_probs, score=sum(log_probs, 0.0)
            )

    def _target(self, target: Source, name: str) -> list[int]:
        runtime = self._target_runtime
        if isinstance(target, str):
            ids = runtime.tokenizer.wrap(self._uncut(runtime, checked_text(target, name), name)).ids
        else:
            ids = given_ids(target, name)
        _require_room(len(ids), runtime.window, name)
        check_ids(np.asarray(ids), runtime.config, name, "decoder")
        return ids

    def _whole_text(self, text: Source, name: str) -> list[Example]:
        runtime, opening = self._runtime, list[int]()
        if isinstance(text, str):
            opening, ids = runtime.tokenizer.opening, ids_of(runtime, text, name, self._long)
        else:
            ids = _some_ids(text, name)
        if self._long != "chunk":
            cuts_start = runtime.optional_tokenizer and runtime.tokenizer.cuts_start
            length, end = len(opening) + len(ids), "first" if cuts_start else "last"
            cut = excess_to_cut(length, runtime.window, name, self._long, end)
            ids = ids[cut:] if cuts_start else ids[: len(ids) - cut]
        return self._windows(opening, ids, name)

    def _continuation(self, context: Source, text: Source, name: str) -> list[Example]:
        """Only the context is ever cut, and from its beginning."""
        runtime, long = self._runtime, self._long
        if isinstance(context, str) and isinstance(text, str):
            given, scored = self._split_at_token(context, text, name)
        else:
            is_text = isinstance(context, str)
            given = self._context_ids(context, name) if is_text else given_ids(context, name)
            scored = (
                self._uncut(runtime, text, name) if isinstance(text, str) else _some_ids(text, name)
            )
        require(bool(scored), f"{name}'s continuation", text, "a text that has tokens")
        opening = runtime.tokenizer.opening if isinstance(context, str) else []
        opening = opening if opening or given else [self._first_token(name)]
        fewest = 0 if opening else 1  # The first of the scored tokens needs something before it.
        if long == "chunk":
            cut = len(opening) + len(given) + len(scored) - runtime.window
            cut = max(min(cut, len(given) - fewest), 0)
        else:
            room = runtime.window - len(opening) - fewest
            _require_room(len(scored), room, f"{name}'s continuation")
            length = len(opening) + len(given) + len(scored)
            cut = excess_to_cut(length, runtime.window, name, long, "first")
        return self._windows(opening + given[cut:], scored, name)

    def _split_at_token(self, context: str, text: str, name: str) -> tuple[list[int], list[int]]:
        """The ids that each has in the two together, as lm-evaluation-harness takes them."""
        require(bool(text), f"{name}'s continuation", text, "some text")
        # A space belongs to the token of the word that follows it.
        context, text = context.rstrip(), context[len(context.rstrip()) :] + text
        runtime, ending = self._runtime, context[-_LONGEST_WORD:]
        given, alone = self._context_ids(context, name), self._uncut(runtime, text, name)
        before, joined = (
            runtime.tokenizer.text_ids(x, warn=False) for x in (ending, ending + text)
        )
        shared = sum(itertools.takewhile(bool, map(operator.eq, before, joined)))
        decode = runtime.tokenizer.decode
        if shared < len(before) and decode(before + alone) == decode(joined):
            return given, alone  # They meet inside a token, and can be spelt apart.
        return given[: len(given) - len(before) + shared], joined[shared:]

    def _context_ids(self, context: Any, name: str) -> list[int]:
        if not context.strip():
            return self._runtime.tokenizer.text_ids(context)
        return ids_of(self._runtime, context, name, self._long, keep_end=True)

    def _uncut(self, runtime: Runtime, text: str, name: str) -> list[int]:
        """A huge text is refused before all of it is tokenised, unless it is read in windows."""
        with blamed_on(name):
            if runtime.config.has_encoder or self._long != "chunk":
                _require_room(len(overflowing_sample(runtime, text)), runtime.window, "it")
            return runtime.tokenizer.text_ids(text)

    def _first_token(self, name: str) -> int:
        """What a text with no context follows: the BOS token, or else an earlier text's EOS."""
        tokenizer, options = self._runtime.optional_tokenizer, self._runtime.settings.options
        starts = as_ids(tokenizer.bos_id if tokenizer else None)
        for token in (*starts, *as_ids(options.get("eos_token_id"))):
            return token
        raise JaxbartError(f"{name} has no context, and the model has no BOS token; give it one.")

    def _windows(self, given: list[int], scored: list[int], name: str) -> list[Example]:
        """With `long="chunk"`, consecutive windows, each of which begins with no context."""
        window, ids = self._runtime.window, given + scored
        inputs, labels = ids[:-1], ([IGNORED] * len(given) + scored)[1:]
        for part in itertools.batched(ids, window):
            check_ids(np.asarray(part), self._runtime.config, name)
        return [
            {"target": inputs[start : start + window], "labels": labels[start : start + window]}
            for start in range(0, len(inputs), window)
        ]


def _some_ids(ids: Any, name: str) -> list[int]:
    if not (found := given_ids(ids, name)):
        raise JaxbartError(f"{name} is empty; give it some token ids, or remove it.")
    return found


def _require_room(length: int, room: int, name: str) -> None:
    if length > room:
        raise JaxbartError(
            f"{name} has more than the {room:,} tokens that the model can score at once, and "
            "cutting it would change its score; shorten it."
        )


def _log_probs(model: Transformer, hidden: Array, batch: Batch, context: Context) -> Array:
    logits = model.logits(hidden, context)
    chosen = jnp.take_along_axis(logits, jnp.maximum(batch.labels, 0)[..., None], -1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, -1)
