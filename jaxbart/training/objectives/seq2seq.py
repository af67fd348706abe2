"""Learning to write a target from a source."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxbart.engine.examples import Example, teacher_forced
from jaxbart.files.records import Record
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.generation import Generation
from jaxbart.training.objectives.base import BOTH_SIDES, Objective


class Seq2Seq(Objective):
    shapes, names = (BOTH_SIDES,), ("source", None, "target")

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
        ids = tokenizer.text_ids(values[1])
        if ids[-1:] == tokenizer.wrap(()).ids[-1:]:  # With `special_tokens`, it may have its EOS.
            ids.pop()
        if source and (target := self._fitted(tokenizer, ids)):
            yield teacher_forced(source, target.ids, self.settings.start_token)

    def outputs(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
        sources = [(x, ids) for x in records if (ids := self.source_ids(x.text))]
        generation = Generation(runtime, seed=0, batch_size=16)
        results = generation.run(generation.prepare(ids, x.place) for x, ids in sources)
        return ((x, result.text) for (x, _), result in zip(sources, results, strict=True))
