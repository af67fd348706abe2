"""What the bodies of all routes share."""

import zlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, FailFast, Field, model_validator

from jaxbart.decoding.options import MOST_PHRASES, SAMPLING_FILTERS
from jaxbart.structured.stops import LONGEST_STOP, MOST_STOPS

SAMPLING_OPTIONS = set(SAMPLING_FILTERS)
MOST_ENTRIES = 1000  # Of choices, biases or a glossary, so that options are quick to read.
_MOST_FIELDS = 64

# Otherwise a long list of wrong values would give an error for each, which takes seconds.
type ListOf[T] = Annotated[list[T], FailFast()]
type OneOrMore[T] = T | ListOf[T]
type Entry = Annotated[str, Field(max_length=256)]
type StopString = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
type StopStrings = Annotated[list[StopString], Field(max_length=MOST_STOPS)]


class Body(BaseModel):
    """A field that is unknown, or of the wrong type, is refused. A null is as if left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MOST_FIELDS:
            raise ValueError(f"no route has {len(fields):,} fields")
        return {name: value for name, value in fields.items() if value is not None}

    def settings(self, **fields: str) -> dict[str, Any]:
        """A task's settings: each keyword names one, and its value names the field that has it."""
        values = {setting: getattr(self, field) for setting, field in fields.items()}
        return {setting: value for setting, value in values.items() if value is not None}


class Decoding(Body):
    """Decoding options. One that is left out keeps the checkpoint's value."""

    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    num_beam_groups: int | None = None
    diversity_penalty: float | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = Field(default=None, le=16)
    sequence_bias: list[Any] | None = Field(default=None, max_length=MOST_ENTRIES)
    required_phrases: ListOf[Entry] | None = Field(default=None, max_length=MOST_PHRASES)
    phrases_in_order: bool | None = None
    choices: ListOf[Entry] | None = Field(default=None, max_length=MOST_ENTRIES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)

    def options(self) -> dict[str, Any]:
        """The options as `generate` takes them."""
        options = self.model_dump(include=set(Decoding.model_fields), exclude_none=True)
        if self.seed is not None and not 0 <= self.seed < 2**32:  # `generate` takes only 32 bits.
            options["seed"] = zlib.crc32(str(self.seed).encode())
        if (do_sample := self.asks_for_sampling()) is None:
            return options
        # The best token passes every filter, so greedy decoding loses nothing without them.
        kept = {name: x for name, x in options.items() if do_sample or name not in SAMPLING_OPTIONS}
        return kept | {"do_sample": do_sample}

    def asks_for_sampling(self) -> bool | None:
        """Clients ask for samples by a temperature or a filter. None if the request is silent."""
        if self.temperature == 0 or self.top_p == 0:
            return False
        if self.do_sample is None and self.model_fields_set & SAMPLING_OPTIONS:
            return True
        return self.do_sample


def as_list[T](values: T | list[T] | None) -> list[T]:
    return values if isinstance(values, list) else [] if values is None else [values]
