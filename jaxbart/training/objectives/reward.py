"""Group relative policy optimisation (Shao et al. 2024), averaged over tokens (Yu et al. 2025)."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.analysis import metrics
from jaxbart.decoding import Options
from jaxbart.engine.examples import IGNORED, Batch, Example
from jaxbart.errors import JaxbartError, is_number
from jaxbart.files.records import label_name
from jaxbart.files.rows import look_up
from jaxbart.hub.module_file import OwnFunction
from jaxbart.training.data import pipeline
from jaxbart.training.objectives.prompts import Prompted, texts_in
from jaxbart.training.recipe import BUILT_IN_REWARDS, Recipe
from jaxbart.training.step.learner import Learner
from jaxbart.training.step.losses import Terms, sum_over_labels

_NEW_TOKENS = 128
_REFERENCE_FIELDS = ("completion", "target", "reference", "chosen")
_BUILT_IN = {"rouge": metrics.rouge_of_one, "bleu": metrics.bleu_of_one}


class Reward(Prompted):
    uses_dropout, packs = False, False

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return bool(self.recipe.beta)

    @classmethod
    def batch_shape(
        cls, recipe: Recipe, sources: Sequence[pipeline.Source]
    ) -> pipeline.PackedShape:
        """A row for each prompt. Its tokens and those of all its samples count."""
        written = recipe.num_generations * (recipe.max_new_tokens or _NEW_TOKENS)
        rows = recipe.batch_tokens / (pipeline.mean_lengths(sources)["source"] + written)
        return replace(super().batch_shape(recipe, sources), rows=max(round(rows), 1))

    @cached_property
    def new_tokens(self) -> int:
        most = self.limit if self.config.has_encoder else self.limit - 1
        if (self.recipe.max_new_tokens or 0) > most:
            raise JaxbartError(f"max_new_tokens must fit an example; lower it to {most:,}.")
        return self.recipe.max_new_tokens or min(_NEW_TOKENS, self.limit // 2)

    def longest_output(self, stored: int) -> int:
        return self.new_tokens

    def examples_of(self, *values: Any) -> Iterator[Example]:
        prompt, row = values
        self._function  # noqa: B018  A wrong name is refused before the first step.
        references = self._references(row) if self.recipe.reward in BUILT_IN_REWARDS else None
        stored = json.dumps([row, references], default=str).encode()
        as_ids = np.frombuffer(stored + b" " * (-len(stored) % 4), "<i4")  # As a corpus holds it.
        for turn in self.fitted_turns(self.prompt_ids(prompt, row), [[IGNORED]], self.new_tokens):
            yield self.alternatives(turn.prompt, [turn.answer]) | {"_row": as_ids}

    def question(self, *values: Any) -> tuple[list[int], list[str]]:
        return self.prompt_ids(*values), self._references(values[1])

    @cached_property
    def sampling(self) -> Options:
        """The model's own distribution, whatever its decoding defaults are."""
        start, first = 0, None
        if self.config.has_encoder:
            start, first = (
                self.settings.start_token,
                self.settings.options.get("forced_bos_token_id"),
            )
        return Options(
            decoder_start_token_id=start,
            forced_bos_token_id=first,
            eos_token_id=self.ends,
            do_sample=True,
            temperature=self.recipe.temperature,
            num_return_sequences=self.recipe.num_generations,
            max_new_tokens=self.new_tokens,
        )

    def rollout(
        self, examples: Sequence[Any], samples: Sequence[Sequence[list[int]]]
    ) -> tuple[list[Example], dict[str, float]]:
        tokenizer = self.tokenizer if self.config.has_encoder else self.tokenizer.continuing()
        answers = [ids for group in samples for ids in group]
        texts = [tokenizer.decode(x[:-1] if x[-1] in self.ends else x) for x in answers]
        stored = [json.loads(x["_row"].tobytes()) for x in examples for _ in samples[0]]
        rows, references = map(list, zip(*stored, strict=True))
        rewards = self._rewards(texts, rows, references).reshape(len(examples), -1)
        spread = rewards.std(-1, ddof=1, keepdims=True)
        advantages = (rewards - rewards.mean(-1, keepdims=True)) / (spread + 1e-4)

        learnt = []
        for example, group, own in zip(examples, samples, advantages, strict=True):
            each = self.alternatives(example["source"].tolist(), group)
            if self.sampling.forced_bos_token_id is not None:  # The model did not choose it.
                each["labels"][0] = IGNORED
            learnt.append(each | {"advantages": np.tile(np.float32(own), (len(each["labels"]), 1))})
        return learnt, {
            "reward": rewards.mean(),
            "equal_rewards": (np.ptp(rewards, -1) == 0).mean(),  # Such a group teaches nothing.
            "answer_length": float(np.mean(list(map(len, answers)))),
            "unfinished": float(np.mean([ids[-1] not in self.ends for ids in answers])),
        }

    def loss(self, model: Learner, batch: Batch, key: Array | None) -> tuple[Array, Terms]:
        """Each batch is sampled anew, so the ratio of probabilities is 1, and is never clipped."""
        beta, temperature = self.recipe.beta or 0, self.recipe.temperature

        def of_tokens(log_probs: Array, shares: Array, advantages: Array, *first: Array) -> Any:
            weights = shares * jnp.exp(log_probs - jax.lax.stop_gradient(log_probs))
            gaps = first[0] - log_probs if first else 0.0
            divergence = weights * (jnp.exp(gaps) - gaps - 1)
            return beta * divergence - weights * advantages, divergence

        shares = (batch.labels != IGNORED) / self.count(batch).clip(min=1)
        first = [model.reference.token_log_probs(batch, None, temperature)] if beta else []
        arrays, hidden = [shares, batch.extras["advantages"], *first], model.hidden_states(batch)
        loss, divergence = sum_over_labels(
            of_tokens, arrays, model.module, hidden, batch.labels, model.context, temperature
        )
        return loss, {"kl": divergence} if beta else {}

    @cached_property
    def _function(self) -> Callable[..., Any] | None:
        reward = self.recipe.reward
        if not isinstance(reward, str) or reward in BUILT_IN_REWARDS:
            return reward if callable(reward) else None
        function = OwnFunction.of(
            reward, "--reward", "take the lists of texts and rows, and return numbers"
        )
        function.load()
        return function

    def _rewards(self, texts: list[str], rows: list[Any], references: list[Any]) -> np.ndarray:
        if self._function is None:
            return np.array(list(map(_BUILT_IN[str(self.recipe.reward)], texts, references)))
        try:
            found = self._function(texts, rows)
        except JaxbartError:
            raise
        except Exception as error:
            raise JaxbartError(
                f"The reward raised {error!r:.200}; mend it, and resume the run."
            ) from error
        found = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(found, list | tuple) or len(found) != len(texts):
            raise JaxbartError(
                f"The reward returned {found!r:.60} for {len(texts)} texts; return one number each."
            )
        for text, value in zip(texts, found, strict=True):
            if not (is_number(value) or isinstance(value, bool | np.bool)):
                raise JaxbartError(
                    f"The reward of {text!r:.80} is {value!r:.20}; return a finite number for it."
                )
        return np.array(found, float)

    def _references(self, row: Mapping[str, Any]) -> list[str]:
        for name in [self.recipe.target_field] if self.recipe.target_field else _REFERENCE_FIELDS:
            try:
                value = look_up(row, name)
            except KeyError:
                continue
            listed = value if isinstance(value, list) else [value or ""]
            if listed and isinstance(listed[0], dict):
                listed = texts_in(value, "assistant")[-1:]
            if references := list(filter(None, map(label_name, listed))):
                return references
        raise JaxbartError(
            "it has no text to compare an answer with; give it a completion, or name that column "
            "with --target-field."
        )
