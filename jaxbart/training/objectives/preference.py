"""Direct preference optimisation (Rafailov et al. 2023)."""

from collections.abc import Iterator
from typing import Any

import jax
from jaxtyping import Array

from jaxbart.engine.examples import Batch, Example
from jaxbart.errors import JaxbartError
from jaxbart.training.objectives.prompts import Prompted
from jaxbart.training.step.learner import Learner
from jaxbart.training.step.losses import Terms

_BETA = 0.1


class Preference(Prompted):
    answers, uses_reference, uses_dropout = ("chosen", "rejected"), True, False

    def examples_of(self, *values: Any) -> Iterator[Example]:
        prompt, *answers, row = values
        chosen, rejected = (self.turns(prompt, answer, row)[-1] for answer in answers)
        if chosen.prompt != rejected.prompt:
            raise JaxbartError(
                "chosen and rejected differ before their last answers; split the row."
            )
        if turns := self.fitted_turns(chosen.prompt, [chosen.answer, rejected.answer]):
            yield self.alternatives(turns[0].prompt, [turn.answer for turn in turns])

    def count(self, batch: Batch) -> Array:
        return batch.extras["present"].sum()

    def loss(self, model: Learner, batch: Batch, key: Array | None) -> tuple[Array, Terms]:
        """-log sigmoid(β (gain of the chosen - gain of the rejected)), over the reference model."""
        log_probs = model.example_log_probs(batch, key)
        gains = log_probs - model.reference.example_log_probs(batch)
        margins = (self.recipe.beta or _BETA) * (gains[..., 0] - gains[..., 1])
        each = {
            "loss": -jax.nn.log_sigmoid(margins),
            "accuracy": margins > 0,
            "margin": margins,
            "chosen_log_prob": log_probs[..., 0],  # It often falls too, only more slowly.
            "rejected_log_prob": log_probs[..., 1],
        }
        shares = batch.extras["present"] / self.count(batch).clip(min=1)
        means = {name: (shares * x).sum() for name, x in each.items()}
        return means.pop("loss"), means
