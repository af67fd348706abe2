"""Learning to write a target from a source."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxbart.engine.examples import Example, teacher_forced
from jaxbart.files.records import Record
from jaxbart.training.objectives.base import Objective


class Seq2Seq(Objective):
    head, names = "language", ("source", None, "target")

    @classmethod
    def targets(cls, records: Iterable[Record]) -> Iterator[str]:
        return (record.values[1].strip() for record in records)

    def source_ids(self, text: str) -> list[int] | None:
        """With the recipe's prefix, or None if the text is skipped for its length."""
        source = self._fitted(
            self.tokenizer, self.tokenizer.text_ids(self.recipe.source_prefix + text)
        )
        return source.ids if source else None

    def examples_of(self, *values: Any) -> Iterator[Example]:
        source, tokenizer = self.source_ids(values[0]), self.settings.framed(self.tokenizer.target)
        if source and (target := self._fitted(tokenizer, tokenizer.text_ids(values[1]))):
            yield teacher_forced(source, target.ids, self.settings.start_token)
