"""Each task's way from rows of a file to examples: once when stored, and again when drawn."""

from jaxbart.training.objectives.base import Objective
from jaxbart.training.objectives.labelled import Classify, Regress, Span, Tag
from jaxbart.training.objectives.seq2seq import Seq2Seq
from jaxbart.training.objectives.unlabelled import (
    CausalLanguage,
    Denoise,
    MaskedLanguage,
    RestoreSpans,
)
from jaxbart.training.recipe import SPAN_CORRUPTION, Recipe, TaskKind

__all__ = ["Objective", "Seq2Seq", "Span", "objective_for"]

_BY_TASK: dict[TaskKind, type[Objective]] = {
    "seq2seq": Seq2Seq,
    "denoise": Denoise,
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "span": Span,
    "masked-lm": MaskedLanguage,
    "causal-lm": CausalLanguage,
}


def objective_for(recipe: Recipe) -> type[Objective]:
    return RestoreSpans if SPAN_CORRUPTION in recipe.noise else _BY_TASK[recipe.task]
