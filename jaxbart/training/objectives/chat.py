"""Learning the answers of a conversation, or a prompt's completion."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from jaxbart.engine.examples import Example, continued, teacher_forced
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
        turns = (x for y in self.turns(*values) for x in self.fitted_turns(y.prompt, [y.answer]))
        if self.config.has_encoder:
            yield from (teacher_forced(*turn, self.settings.start_token) for turn in turns)
            return
        examples: list[Example] = []
        so_far: list[int] = []
        for prompt, answer in turns:
            example = continued(prompt, answer)
            if so_far and prompt[: len(so_far)] == so_far:
                example["labels"][: len(so_far) - 1] = examples.pop()["labels"]
            examples.append(example)
            so_far = prompt + answer
        yield from examples


def _has_messages(rows: Iterator[Record], field: Field) -> bool:
    with suppress(JaxbartError, KeyError):  # Reading it for a prompt will name the fault.
        [row] = next(rows).values
        look_up(row, field.name)
        return not (field.is_given and find_key(row, "completion"))
    return False
