"""Each task's way from rows of a file to examples: once when stored, and again when drawn."""

from collections.abc import Callable, Iterable, Iterator

from jaxbart.errors import require
from jaxbart.files.records import Record
from jaxbart.hub.module_file import OwnFunction
from jaxbart.training.objectives.base import Objective
from jaxbart.training.objectives.chat import Chat
from jaxbart.training.objectives.labelled import Classify, Regress, Span, Tag
from jaxbart.training.objectives.pairs import Embed
from jaxbart.training.objectives.preference import Preference
from jaxbart.training.objectives.reward import Reward
from jaxbart.training.objectives.seq2seq import Seq2Seq
from jaxbart.training.objectives.speech import Transcribe
from jaxbart.training.objectives.unlabelled import (
    CausalLanguage,
    Denoise,
    MaskedLanguage,
    RestoreSpans,
)
from jaxbart.training.recipe import SPAN_CORRUPTION, Recipe, TaskKind

__all__ = ["Objective", "Records", "Seq2Seq", "objective_for", "targets_of"]

# Reads the training data of a recipe's part, by its name, as often as it is called.
Records = Callable[[str], Iterable[Record]]

_BY_TASK: dict[TaskKind, type[Objective]] = {
    "seq2seq": Seq2Seq,
    "denoise": Denoise,
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "span": Span,
    "masked-lm": MaskedLanguage,
    "causal-lm": CausalLanguage,
    "embed": Embed,
    "chat": Chat,
    "preference": Preference,
    "reward": Reward,
    "transcribe": Transcribe,
}


def objective_for(recipe: Recipe) -> type[Objective]:
    """This runs any file that the recipe names, so it is never for a recipe from a run's folder."""
    if (own := recipe.objective) is not None:
        kind = (
            OwnFunction.of(own, "--objective", "define a class").load()
            if isinstance(own, str)
            else own
        )
        is_objective = isinstance(kind, type) and issubclass(kind, Objective)
        require(is_objective, "objective", own, "a subclass of jaxbart.training.Objective")
        return kind
    return RestoreSpans if SPAN_CORRUPTION in recipe.noise else _BY_TASK[recipe.task]


def targets_of(recipe: Recipe, records: Records) -> Iterator[str]:
    """The texts that the model learns to write, from every part of the recipe."""
    for name, part in recipe.parts.items():
        yield from objective_for(part).targets(records(name))
