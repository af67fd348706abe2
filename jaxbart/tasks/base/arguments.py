"""The keyword arguments of the tasks. The command line reads them, so this imports no JAX.

A `Setting` declares one once: for editors, the checks, the task's docstring and its flag.
"""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_args, get_origin

from jaxbart.errors import JaxbartError, require, require_choice, require_integer, suggestion

LARGEST_BATCH = 4096
TEMPLATE = "This example is {}."
LONG_HELP = "What to do with input over the model's maximum length."
Long = Literal["error", "truncate", "chunk"]
Grouping = Literal["word", "token", "none"]
Pooling = Literal["mean", "first", "last", "max"]


class Setting(NamedTuple):
    default: Any
    help: str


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


_BATCH_SIZE, _LONG = "The most rows of tokens in a forward pass.", Setting("error", LONG_HELP)


class _Task(TypedDict, total=False):
    special_tokens: bool


class FillMaskArguments(_Task, total=False):
    top_k: Annotated[int, Setting(5, "How many candidates for each mask.")]
    batch_size: Annotated[int, Setting(8, _BATCH_SIZE)]


class ClassifyArguments(_Task, total=False):
    labels: Annotated[Sequence[str] | None, Setting(None, "Choose among these, zero-shot.")]
    template: Annotated[str | None, Setting(None, f"The claim to test; by default {TEMPLATE!r}")]
    multi_label: Annotated[bool, Setting(False, "Score each label on its own.")]
    long: Annotated[Literal["error", "truncate"], _LONG]
    batch_size: Annotated[int, Setting(16, _BATCH_SIZE)]


class AnswerArguments(_Task, total=False):
    window: Annotated[int | None, Setting(None, "Tokens read at once; by default 384.")]
    stride: Annotated[int | None, Setting(None, "Tokens that windows share; by default a third.")]
    max_answer_length: Annotated[int, Setting(30, "In tokens.")]
    batch_size: Annotated[int, Setting(16, _BATCH_SIZE)]


_GROUPING = (
    '"word" gives each word the label of its first token, and joins words into entities. "token" '
    'joins tokens by their own labels. "none" gives each token its full label, such as B-PER.'
)


class TagArguments(_Task, total=False):
    grouping: Annotated[Grouping, Setting("word", _GROUPING)]
    window: Annotated[int | None, Setting(None, "Tokens read at once; by default the most.")]
    stride: Annotated[int | None, Setting(None, "Tokens that windows share; by default a quarter.")]
    batch_size: Annotated[int, Setting(16, _BATCH_SIZE)]


class EmbedArguments(_Task, total=False):
    """None leaves in force what sentence-transformers saved with the checkpoint."""

    pooling: Annotated[Pooling | None, Setting(None, "By default the checkpoint's, or mean.")]
    normalize: Annotated[bool | None, Setting(None, "To length 1; by default as the checkpoint.")]
    prompt: Annotated[str | None, Setting(None, 'Put this before each text, as "query: ".')]
    long: Annotated[Literal["error", "truncate"] | None, Setting(None, LONG_HELP)]
    batch_size: Annotated[int, Setting(16, _BATCH_SIZE)]


class ScoreArguments(_Task, Languages, total=False):
    task: Annotated[
        str | None, Setting(None, "Apply this of the checkpoint's task_specific_params.")
    ]
    long: Annotated[Long, _LONG]
    batch_size: Annotated[int, Setting(4, _BATCH_SIZE)]


class TranscribeArguments(TypedDict, total=False):
    language: Annotated[str | None, Setting(None, "A code such as de; by default it is detected.")]
    translate: Annotated[bool | None, Setting(None, "Write English, whatever is spoken.")]
    timestamps: Annotated[bool, Setting(True, "Have the model time each segment.")]
    num_beams: Annotated[int | None, Setting(None, "By default 5, or 1 with a temperature.")]
    temperature: Annotated[float, Setting(0.0, "Above 0, sample.")]
    seed: Annotated[int | None, Setting(None, "Make samples repeatable.")]
    batch_size: Annotated[int | None, Setting(None, "The most windows of 30 seconds at once.")]


@functools.cache
def declared(arguments: Any) -> dict[str, tuple[Any, ...]]:
    """The type and the `Setting` of each argument that has one."""
    found = arguments.__annotations__.items()
    return {name: get_args(kind) for name, kind in found if get_origin(kind) is Annotated}


def with_defaults[Arguments](arguments: type[Arguments], given: Mapping[str, Any]) -> Arguments:
    """Refuse a mistyped name, and a choice or a switch with a wrong value. Tasks check the rest."""
    known = list(arguments.__annotations__)
    for name in given.keys() - known:
        raise JaxbartError(
            f"There is no setting {name}.{suggestion(name, known)} There are {', '.join(known)}."
        )
    settings: Any = dict.fromkeys(known)
    for name, (kind, setting) in declared(cast(Any, arguments)).items():
        value = settings[name] = given.get(name, setting.default)
        if value is setting.default:
            continue
        kind = get_args(kind)[0] if type(None) in get_args(kind) and value is not None else kind
        if get_origin(kind) is Literal:
            require_choice(name, value, get_args(kind))
        require(kind is not bool or value in (True, False), name, value, "true or false")
        if name == "batch_size":
            require_integer(name, value, 1, LARGEST_BATCH)
    return settings | given


def documents_settings[Method: Callable[..., Any]](method: Method) -> Method:
    """Add those of the method's `**settings` to its docstring."""
    [arguments] = get_args(method.__annotations__["settings"])
    lines = [
        f"    {name}: {x.help}" + f" By default {x.default!r}." * (x.default is not None)
        for name, (_, x) in declared(arguments).items()
    ]
    section = "\n".join(["Other Parameters:", *lines, "", "Examples:"])
    method.__doc__ = inspect.cleandoc(method.__doc__ or "").replace("Examples:", section)
    return method
