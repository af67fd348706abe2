"""Learning the answers of a conversation, or a prompt's completion."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from jaxbart.engine.examples import Example
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.files.records import Record, read_records
from jaxbart.files.rows import Field, field_or_default, find_key, look_up
from jaxbart.training.objectives.base import read_options
from jaxbart.training.objectives.prompts import Prompted, parsed
from jaxbart.training.recipe import Recipe


class Chat(Prompted):
    answers = ("completion",)

    @classmethod
    def records(cls, recipe: Recipe, paths: Sequence[str]) -> Iterator[Record]:
        """A file has `messages`, which count as a completion with no prompt, or the other two."""
        field = field_or_default(recipe.source_field, "messages", "--source-field", is_text=False)
        whole, options = field._replace(is_whole_row=True), read_options(recipe)
        for path in paths:
            if recipe.target_field or not _has_messages(
                read_records(path, whole, options=options), field
            ):
                yield from super().records(recipe, [path])
                continue
            for record in read_records(path, field, whole, options=options):
                with blamed_on(record.place):
                    values: list[Any] = [[], parsed(record.values[0]), record.values[1]]
                yield record._replace(values=values)

    def examples_of(self, *values: Any) -> Iterator[Example]:
        """A decoder learns several turns at once, for as long as each prompt extends the last."""
        joined: Any = None
        for prompt, answer in self.turns(*values):
            for turn in self.fitted_turns(prompt, [answer]):
                example = self.example_of(turn)
                if joined and not self.config.has_encoder:
                    so_far = joined["target"] + joined["labels"][-1:]
                    if turn.prompt[: len(so_far)] == so_far:
                        example["labels"][: len(joined["labels"])] = joined["labels"]
                        joined = None
                yield from filter(None, [joined])
                joined = example
        yield from filter(None, [joined])


def _has_messages(rows: Iterator[Record], field: Field) -> bool:
    with suppress(JaxbartError, KeyError):  # Reading it for a prompt will name the fault.
        [row] = next(rows).values
        look_up(row, field.name)
        return not (field.is_given and find_key(row, "completion"))
    return False
