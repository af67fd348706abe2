"""What the bodies of all routes share."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}


class Body(BaseModel):
    """A field that is unknown, or of the wrong type, is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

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
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = Field(default=None, le=16)
    seed: int | None = None

    def options(self) -> dict[str, Any]:
        """As `generate` takes them. Clients ask for samples by a temperature, and 0 is greedy."""
        options = self.model_dump(include=set(Decoding.model_fields), exclude_none=True)
        if options.get("temperature") == 0:
            # The best token passes every filter, so leaving them out changes nothing.
            return {k: x for k, x in options.items() if k not in _SAMPLING} | {"do_sample": False}
        return {"do_sample": True} | options if options.keys() & _SAMPLING else options


def as_list[T](values: T | list[T] | None) -> list[T]:
    return values if isinstance(values, list) else [] if values is None else [values]
