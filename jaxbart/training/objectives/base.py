"""What every objective is, with its defaults."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array

from jaxbart.config import Head, Side
from jaxbart.decoding import Options
from jaxbart.engine.examples import IGNORED, Batch, Example, of_frames
from jaxbart.errors import JaxbartError, TruncationWarning, blamed_on
from jaxbart.files.records import ReadOptions, Record, read_records
from jaxbart.files.rows import Field, field_or_default
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.hub.settings import Settings
from jaxbart.layers.tokens import check_frames, check_ids
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tokenize.tokenizer import Tokenizer, Wrapped
from jaxbart.training.data import pipeline
from jaxbart.training.objectives.labels import NO_LABELS, LabelSet
from jaxbart.training.recipe import Recipe
from jaxbart.training.step.learner import Learner
from jaxbart.training.step.losses import Terms, count_labels

BOTH_SIDES: tuple[Side, ...] = ("encoder", "decoder")


def read_options(recipe: Recipe) -> ReadOptions:
    return ReadOptions(
        input_format=recipe.input_format, encoding=recipe.encoding, lines=recipe.lines
    )


class Objective:
    """What a run learns: how a row becomes examples, and the loss of a batch of them.

    Subclass it, and name your class as the recipe's `objective`. Its instance has the run's
    `recipe`, `config`, `tokenizer` and length `limit`. The manual has
    [a whole one](../post-training.md#write-an-objective).

    Args:
        recipe: the run's. The run itself makes the instance.
        settings: the first model's.
        tokenizer: the first model's.

    Attributes:
        columns: those of the rows that `examples_of` is given.
        head: the model's, as in `Config`; by default "language".
        packs: whether a row of a batch may hold several examples; true by default.
        uses_reference: whether `loss` reads `model.reference`.
        uses_dropout: true by default.

    Examples:
        >>> class OnIds(Objective):
        ...     columns = ("ids",)
        ...     def examples_of(self, ids):
        ...         yield {"target": ids[:-1], "labels": ids[1:]}
        >>> Recipe(model="gpt2", objective=OnIds, train="ids.jsonl", out="run").objective.columns
        ('ids',)
    """

    columns: tuple[str, ...] = ()
    head: ClassVar[Head] = "language"
    packs, uses_reference, uses_dropout = True, False, True
    # The stacks that a model may have. A preset is cut down to the first that it can be.
    shapes: ClassVar[tuple[tuple[Side, ...], ...]] = (BOTH_SIDES, ("decoder",), ("encoder",))
    # The default names of the source, pair and target fields, which flags may change.
    names: ClassVar[tuple[str | None, str | None, str | None]] = (None, None, None)
    always_ends = False  # Whether every example teaches a decoder to end its text.
    sees_whole_batch = False  # Its loss cannot be split into micro-batches, and splits itself.

    def __init__(self, recipe: Recipe, settings: Settings, tokenizer: Tokenizer) -> None:
        self.recipe, self.settings, self.config = recipe, settings, settings.config
        self.tokenizer = tokenizer.with_special_tokens() if recipe.special_tokens else tokenizer
        self.limit = recipe.max_length or self.config.max_position_embeddings
        if self.limit > self.config.max_position_embeddings:
            raise JaxbartError(
                f"max_length exceeds the model's {self.config.max_position_embeddings:,} "
                "positions; lower it."
            )
        self._too_long = 0

    def examples_of(self, *values: Any) -> Iterator[Example]:
        """The examples of one row. Each has ids under `source` or `target` or both, and `labels`.

        If the config has `source_features`, `source` is an array of frames. Any other name goes
        to `batch.extras`: one number, or one for each of the labels.

        Args:
            *values: the row's, one for each of `columns`.
        """
        raise JaxbartError(f"{type(self).__name__} has no method examples_of; write one.")

    def loss(self, model: Learner, batch: Batch, key: Array | None) -> tuple[Array, Terms]:
        """The mean loss, and further numbers to log. By default, the labels' cross-entropy.

        Args:
            model: as a run's own `loss` gets it.
            batch: of this objective's examples.
            key: a random key, for dropout.
        """
        return model.loss(batch, key), {}

    def count(self, batch: Batch) -> Array:
        """What `loss` is a mean over, so that parts of a batch add up. By default, the labels.

        Args:
            batch: of this objective's examples.
        """
        return count_labels(self.config, batch.labels)

    # The rest is for the trainer and the built-in objectives.

    @classmethod
    def fields(cls, recipe: Recipe) -> list[Field]:
        source, pair, target = (name or "" for name in cls.names)
        writes = cls.head in ("language", "none")
        named = [
            field_or_default(
                recipe.source_field, source, "--source-field", is_text=cls.head != "tokens"
            ),
            field_or_default(recipe.pair_field, pair, "--pair-field"),
            field_or_default(recipe.target_field, target, "--target-field", is_text=writes),
            *(Field(name, "the objective's columns", is_text=False) for name in cls.columns),
        ]
        if not (fields := [field for field in named if field.name]):
            raise JaxbartError(f"{cls.__name__} reads no column; name some in its `columns`.")
        return fields

    @classmethod
    def records(cls, recipe: Recipe, paths: Sequence[str]) -> Iterator[Record]:
        fields, options = cls.fields(recipe), read_options(recipe)
        for path in paths:
            yield from read_records(path, *fields, options=options, by_line=True)

    @classmethod
    def training_records(cls, recipe: Recipe) -> Iterator[Record]:
        """The training rows of all the recipe's parts."""
        for part in recipe.parts.values():
            yield from cls.records(part, part.train)

    @classmethod
    def texts(cls, recipe: Recipe, records: Iterable[Record]) -> Iterator[str]:
        """What a new vocabulary is learnt from."""
        fields = cls.fields(recipe)
        yield recipe.source_prefix
        for record in records:
            for value, field in zip(record.values, fields, strict=True):
                if field.is_text or (field.name in cls.columns and isinstance(value, str)):
                    yield value

    @classmethod
    def targets(cls, records: Iterable[Record]) -> Iterator[str]:
        """The texts that the model learns to write, which its vocabulary must be able to spell."""
        return iter(())

    @classmethod
    def label_set(cls, recipe: Recipe) -> LabelSet:
        """The labels that the training data asks of the head."""
        return NO_LABELS

    @classmethod
    def adapt(cls, recipe: Recipe, model: Checkpoint) -> Checkpoint:
        """The first model, with any settings that this objective needs it to have."""
        return model

    @classmethod
    def batch_shape(
        cls, recipe: Recipe, sources: Sequence[pipeline.Source]
    ) -> pipeline.PackedShape:
        corpus = sources[0].train
        packs = cls.packs and "frames" not in corpus.total  # A front end would mix the examples.
        return pipeline.batch_shape(sources, recipe.batch_tokens, corpus.per_example, packs)

    @property
    def has_own_loss(self) -> bool:
        return type(self).loss is not Objective.loss

    @property
    def sampling(self) -> Options | None:
        """If there are any, each step samples with them, and learns from the `rollout`."""
        return None

    def stored(self, records: Iterable[Record], origin: str) -> Iterator[Example]:
        """The examples of the `records`, which messages say are from `origin`."""
        self._too_long = 0
        is_counted = (self.columns or self.has_own_loss) and not self.sees_whole_batch
        for example in self._from_records(records):
            if "frames" in example or self.config.source_features:
                check_frames(example.get("frames"), self.config, f"each source of {origin}")
            elif "source" in example:
                check_ids(np.asarray(example["source"]), self.config, f"A text of {origin}")
            if "target" in example:
                target = np.asarray(example["target"]).T
                check_ids(target, self.config, f"A text of {origin}", self.config.sides[-1])
            # That entry tells a row's examples from its spare places.
            yield example | {"present": 1} if is_counted else example
        if self._too_long:
            action = "cut" if self.recipe.long == "truncate" else "skipped"
            texts = f"{self._too_long:,} texts of over {self.limit:,} tokens"
            warnings.warn(f"{origin}: {action} {texts}.", TruncationWarning, stacklevel=2)

    def drawn(self, stored: Any, rng: np.random.Generator) -> Any:
        """The example as one step sees it. Its source and target are no longer than when stored."""
        return stored

    def rollout(
        self, examples: Sequence[Any], samples: Sequence[Sequence[list[int]]]
    ) -> tuple[list[Example], dict[str, float]]:
        """An example to learn from for each prompt and its samples, and numbers to log."""
        raise NotImplementedError

    def outputs(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
        """What the model writes for validation rows, whose last values are their references."""
        raise NotImplementedError

    def longest_output(self, stored: int) -> int:
        """That the model is taught to write, given the longest labels."""
        return stored

    def skips(self, length: int) -> bool:
        """Whether an example of this length is left out. If it is too long and stays, cut it."""
        if length <= self.limit:
            return False
        if self.recipe.long == "error":
            raise JaxbartError(
                f"it has {length:,} tokens, over the limit of {self.limit:,}; shorten it, or use "
                "--long truncate or --long skip."
            )
        self._too_long += 1
        return self.recipe.long == "skip"

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        for record in records:
            with blamed_on(record.place):
                examples = self.examples_of(*record.values)
                if self.columns:
                    examples = filter(self._is_usable, map(self._with_positions, examples))
                yield from examples

    def _with_positions(self, example: Example) -> Example:
        """A user gives frames as the `source`."""
        if not (self.config.source_features and isinstance(example, dict) and "source" in example):
            return example
        check_frames(frames := np.asarray(example["source"]), self.config, "its source")
        return example | of_frames(self.config, frames)

    def _is_usable(self, example: Example) -> bool:
        """For a user's example, which is never cut: only they know where it may be."""
        sides = [
            x
            for x, has in (("source", "encoder"), ("target", "decoder"))
            if has in self.config.sides
        ]
        if not (
            isinstance(example, dict)
            and example.keys() & {"source", "target", "labels"} == {*sides, "labels"}
        ):
            raise JaxbartError(
                f"For this model, each example is a dictionary with {', '.join(sides)} and labels."
            )
        length = len(example[sides[-1]])
        for name in example.keys() - {"source", "types", "frames"}:
            if np.shape(example[name])[:1] not in ((), (length,)):
                raise JaxbartError(
                    f"it has {len(example[name])} {name} for {length} tokens; give one each."
                )
        longest = length if "frames" in example else max(len(example[side]) for side in sides)
        if longest > self.limit and self.recipe.long == "truncate":
            raise JaxbartError(f"it has {longest:,} tokens; cut it to `limit` in examples_of.")
        return not self.skips(longest)

    def _fitted(self, tokenizer: Tokenizer, *texts: list[int]) -> Wrapped | None:
        """The texts' ids, cut to the limit and given special tokens, or None to skip them."""
        kept = list(map(list, texts))
        excess = sum(map(len, kept)) - tokenizer.text_limit(self.limit, len(kept))
        if self.skips(self.limit + excess):
            return None
        for _ in range(excess):
            max(kept, key=len).pop()
        return tokenizer.wrap(*kept)

    def _labelled(self, tokens: Wrapped, labels: dict[int, int]) -> Example:
        every = [labels.get(place, IGNORED) for place in range(len(tokens.ids))]
        return self.settings.example_of(tokens) | {"labels": every}
