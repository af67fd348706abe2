"""The keyword arguments of `Model`'s methods, for editors and type checkers.

Those methods' docstrings, docs/api.md and docs/decoding.md say what each means.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from jaxbart.tasks.base.sources import Long


class DecodingArguments(TypedDict, total=False):
    """The fields of `decoding.Options`, which declares them. None unsets the checkpoint's value."""

    decoder_start_token_id: int | None
    eos_token_id: int | Sequence[int] | None
    pad_token_id: int | None
    forced_bos_token_id: int | None
    forced_eos_token_id: int | Sequence[int] | None
    decoder_prefix: str | Sequence[int] | None
    required_phrases: Sequence[str | Sequence[int]] | None
    phrases_in_order: bool | None
    choices: Sequence[str] | Sequence[Sequence[int]] | None
    regex: str | re.Pattern[str] | None
    json_schema: Mapping[str, Any] | type | None

    min_length: int | None
    max_length: int | None
    min_new_tokens: int | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None

    num_beams: int | None
    num_return_sequences: int | None
    length_penalty: float | None
    length_alpha: float | None
    early_stopping: bool | Literal["never"] | None
    num_beam_groups: int | None
    diversity_penalty: float | None

    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None

    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    encoder_no_repeat_ngram_size: int | None
    sequence_bias: Mapping[tuple[int, ...], float] | Sequence[Sequence[Any]] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    suppress_tokens: Sequence[int] | None
    logits_processor: Sequence[Callable[..., Any]] | None
    renormalize_logits: bool | None


class DecodingSettings(DecodingArguments, total=False):
    """What every task that generates hands on to `Generation`, unchanged."""

    batch_size: int | None
    seed: int | None
    drafts: bool | None


class GenerationSettings(DecodingSettings, total=False):
    task: str | None
    long: Long
    first_number: int


class TaskArguments(TypedDict, total=False):
    batch_size: int
    special_tokens: bool


class _Generating(DecodingSettings, total=False):
    special_tokens: bool
    per_input: Sequence[Mapping[str, Any]] | None
    align: bool


class GenerateArguments(_Generating, total=False):
    task: str | None
    long: Long


class SummarizeArguments(GenerateArguments, total=False):
    merge: Literal["join", "summary"]


class Languages(TypedDict, total=False):
    source_language: str | None
    target_language: str | None


class TranslateArguments(_Generating, Languages, total=False):
    glossary: Mapping[str, str] | None
    protect: bool


class FillMaskArguments(TaskArguments, total=False):
    top_k: int


class ClassifyArguments(TaskArguments, total=False):
    labels: Sequence[str] | None
    template: str
    multi_label: bool
    long: Long


class AnswerArguments(TaskArguments, total=False):
    window: int | None
    stride: int | None
    max_answer_length: int


class TagArguments(TaskArguments, total=False):
    grouping: Literal["word", "token", "none"]
    window: int | None
    stride: int | None


class EmbedArguments(TaskArguments, total=False):
    pooling: Literal["mean", "first", "last", "max"] | None
    normalize: bool | None
    prompt: str | None
    long: Long | None


class ScoreArguments(TaskArguments, Languages, total=False):
    task: str | None
    long: Long
