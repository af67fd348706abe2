"""Decoding options, with the names and meanings that `transformers` gives them.

Each is declared here, with its default, its valid values and its help. The command line makes its
flags from these declarations before JAX is imported, so this module imports none.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from jaxbart.errors import JaxbartError, is_integer, is_list_of, is_number, require

if TYPE_CHECKING:
    from jaxbart.decoding.automaton import Automaton
    from jaxbart.decoding.choices import Choices

MOST_BEAMS = 1024
MOST_PHRASES, LONGEST_PHRASE = 64, 64
_DEFAULT_NEW_TOKENS = 20
_HUGE = 2**30

# The groups of options, as the command line's help names them.
LENGTH, BEAMS, SAMPLING, TOKENS = "Length", "Beam search", "Sampling", "Constraints on tokens"
FORMS = ("choices", "regex", "json_schema")  # Each says what the whole output may be.
Runs = Sequence[Sequence[int]]


class Rule(NamedTuple):
    """The values that an option takes."""

    expected: str  # In words, for an error.
    holds: Callable[[Any], bool]
    freeze: Callable[[Any], Any] = lambda value: value  # Makes a valid value hashable.
    ids: Callable[[Any], Sequence[int]] = lambda value: ()  # The token ids in a frozen value.


class Bound(NamedTuple):
    """A limit on length, which counts from a sequence's start or from the end of its prompt."""

    tokens: int
    after_prompt: bool

    def given(self, prompt_length: Any) -> Any:
        return self.tokens + self.after_prompt * prompt_length


class _Filler(int):
    """The `pad_token_id` of a model that names none. It fills outputs, and is a token in inputs."""


def as_ids(value: Any) -> tuple[int, ...]:
    """One id, several or None, as a tuple."""
    if value is None:
        return ()
    return (int(value),) if is_integer(value) else tuple(map(int, value))


def _is_id(value: Any) -> bool:
    return is_integer(value) and 0 <= value < 2**31


def _is_run(value: Any) -> bool:
    return is_list_of(value, _is_id) and len(value) > 0


def _is_traced(value: Any) -> bool:
    return hasattr(value, "to_concrete_value")  # As JAX's tracers have.


def _is_temperature(value: Any) -> bool:
    if getattr(value, "shape", None) == ():
        return _is_traced(value) or _is_temperature(value.item())
    return is_number(value) and value > 0


def _are_biases(value: Any) -> bool:
    def is_bias(pair: Any) -> bool:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and _is_run(pair[0])
        return is_pair and (is_number(pair[1]) or pair[1] == -math.inf)

    return is_list_of(list(value.items()) if isinstance(value, Mapping) else value, is_bias)


def _frozen_biases(value: Any) -> Any:
    pairs = value.items() if isinstance(value, Mapping) else value
    return tuple({as_ids(run): float(bias) for run, bias in pairs}.items())


def _are_choices(value: Any) -> bool:
    from jaxbart.decoding.choices import Choices

    return isinstance(value, Choices) or (is_list_of(value, _is_run) and len(value) > 0)


def _frozen_choices(value: Any) -> "Choices":
    from jaxbart.decoding.choices import Choices

    return value if isinstance(value, Choices) else Choices(list(map(as_ids, value)))


def _is_automaton(value: Any) -> bool:
    from jaxbart.decoding.automaton import Automaton

    return isinstance(value, Automaton)


def _whole(lowest: int, highest: int = _HUGE) -> Rule:
    expected = f"a whole number from {lowest} to {highest:,}"
    return Rule(expected, lambda value: is_integer(value) and lowest <= value <= highest)


def _number(expected: str, holds: Callable[[float], bool]) -> Rule:
    return Rule(f"a number {expected}", lambda value: is_number(value) and holds(value))


_BOOL = Rule("true or false", lambda value: isinstance(value, bool))
_STOPPING = Rule('true, false or "never"', lambda x: isinstance(x, bool) or x == "never")
_BEAM_COUNT, _NGRAM_SIZE = _whole(1, MOST_BEAMS), _whole(0, 1024)
_EXPONENT = _number("from -10 to 10", lambda x: abs(x) <= 10)
_MASS = _number("above 0 and at most 1", lambda x: 0 < x <= 1)
_TEMPERATURE = Rule("a number above 0 (for greedy decoding, leave out do_sample)", _is_temperature)
_FUNCTIONS = Rule("a list of functions", lambda value: is_list_of(value, callable), tuple)
_ID = Rule("a token id", _is_id, int, as_ids)
IDS = Rule("a list of token ids", lambda x: _is_id(x) or is_list_of(x, _is_id), as_ids, as_ids)
RUNS = Rule(
    "a list of non-empty lists of token ids",
    lambda value: is_list_of(value, _is_run),
    lambda value: tuple(map(as_ids, value)),
    lambda runs: [id for run in runs for id in run],
)
BIASES = Rule(
    "a list of pairs of token ids and a bias, such as [[[7, 8], -2.5]]",
    _are_biases,
    _frozen_biases,
    lambda pairs: [id for run, _ in pairs for id in run],
)
_CHOICES = Rule(
    "one or more texts, or lists of token ids",
    _are_choices,
    _frozen_choices,
    lambda choices: [choices.largest_id],
)
_AUTOMATON = Rule("made by `Model.options`, which has the vocabulary", _is_automaton)


def _option(default: Any, rule: Rule, group: str, help: str | None = None) -> Any:
    """An option without `help` has no flag."""
    return field(default=default, metadata={"rule": rule, "group": group, "help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to decode. It is validated, frozen and hashable.

    The manual [describes each option](../decoding.md).

    `temperature` may be traced, for options that are made inside `jit`, `vmap` or `grad`.

    Examples:
        >>> Options(decoder_start_token_id=2, num_beams=4, max_new_tokens=20).length_penalty
        1.0
    """

    min_length: int = _option(0, _whole(0), LENGTH, "Counts the start token.")
    max_length: int | None = _option(None, _whole(2), LENGTH, "Counts the start token.")
    min_new_tokens: int | None = _option(None, _whole(0), LENGTH, "Counts generated tokens.")
    max_new_tokens: int | None = _option(None, _whole(1), LENGTH, "Counts generated tokens.")
    stop: "Automaton | None" = _option(
        None, _AUTOMATON, LENGTH, "Text that ends the output; repeat."
    )

    num_beams: int = _option(1, _BEAM_COUNT, BEAMS, "1 is greedy decoding.")
    num_return_sequences: int = _option(1, _BEAM_COUNT, BEAMS, "Beams or samples to print.")
    length_penalty: float = _option(1.0, _EXPONENT, BEAMS, "Divide scores by length ** this.")
    length_alpha: float | None = _option(None, _EXPONENT, BEAMS, "The Transformer paper's penalty.")
    early_stopping: bool | Literal["never"] = _option(
        False, _STOPPING, BEAMS, "When to stop looking for better beams."
    )
    num_beam_groups: int = _option(1, _BEAM_COUNT, BEAMS, "Groups of beams that should differ.")
    diversity_penalty: float = _option(
        0.0, _number("from 0 up", lambda x: x >= 0), BEAMS, "For a token that another group chose."
    )

    do_sample: bool = _option(False, _BOOL, SAMPLING, "Sample; with one beam, unless you say.")
    temperature: float = _option(1.0, _TEMPERATURE, SAMPLING, "Divide logits by this.")
    top_k: int = _option(0, _whole(0), SAMPLING, "Keep this many of the best tokens.")
    top_p: float = _option(1.0, _MASS, SAMPLING, "Keep this much probability.")
    min_p: float = _option(
        0.0,
        _number("from 0 to 1", lambda x: 0 <= x <= 1),
        SAMPLING,
        "Keep tokens this near the best.",
    )
    typical_p: float = _option(1.0, _MASS, SAMPLING, "Keep this much of the most typical tokens.")

    decoder_prefix: Sequence[int] = _option((), IDS, TOKENS, "Text for the output to continue.")
    required_phrases: Runs = _option((), RUNS, TOKENS, "Text that the output must contain; repeat.")
    phrases_in_order: bool = _option(False, _BOOL, TOKENS, "They must come in the order given.")
    choices: "Runs | Choices | None" = _option(
        None, _CHOICES, TOKENS, "A file with a line for each output that is allowed."
    )
    regex: "Automaton | None" = _option(None, _AUTOMATON, TOKENS, "A pattern for the whole output.")
    json_schema: "Automaton | None" = _option(
        None, _AUTOMATON, TOKENS, "A file with a JSON Schema for the output."
    )
    repetition_penalty: float = _option(
        1.0, _number("above 0", lambda x: x > 0), TOKENS, "Above 1 discourages repeats."
    )
    no_repeat_ngram_size: int = _option(0, _NGRAM_SIZE, TOKENS, "Never repeat such an n-gram.")
    encoder_no_repeat_ngram_size: int = _option(
        0, _NGRAM_SIZE, TOKENS, "Never copy such an n-gram from the source."
    )
    sequence_bias: Sequence[tuple[Sequence[int], float]] = _option(
        (), BIASES, TOKENS, "Runs of ids with a bias, as [[[7, 8], -2.5]]."
    )
    bad_words_ids: Runs = _option((), RUNS, TOKENS, "Banned runs, as [[7, 8], [9]].")
    suppress_tokens: Sequence[int] = _option((), IDS, TOKENS, "Banned ids, as 7,8.")
    logits_processor: Sequence[Callable[..., Any]] = _option((), _FUNCTIONS, TOKENS)
    renormalize_logits: bool = _option(False, _BOOL, TOKENS, "Normalise again after these.")

    decoder_start_token_id: int = _option(MISSING, _ID, TOKENS, "The decoder's first input.")
    eos_token_id: int | Sequence[int] = _option((), IDS, TOKENS, "Ids that end the output, as 2,4.")
    pad_token_id: int = _option(_Filler(0), _ID, TOKENS)
    forced_bos_token_id: int | None = _option(None, _ID, TOKENS, "The first generated id.")
    forced_eos_token_id: int | Sequence[int] = _option(
        (), IDS, TOKENS, "The id at the maximum length."
    )

    # No option, but derived: the id that can only be padding. A 0 counts only if it was given.
    padding_id: int | None = field(init=False, repr=False, default=None)

    def __post_init__(self) -> None:
        for name, default, rule in _RULES:
            if (value := getattr(self, name)) is not default:
                require(rule.holds(value), name, value, rule.expected)
                object.__setattr__(self, name, rule.freeze(value))
        if not (isinstance(pad := self.pad_token_id, _Filler) or pad in as_ids(self.eos_token_id)):
            object.__setattr__(self, "padding_id", pad)
        self._check_search()
        self._check_constraints()
        self._check_lengths()

    @property
    def prompt(self) -> tuple[int, ...]:
        """What the decoder is given before it generates."""
        return (self.decoder_start_token_id, *self.decoder_prefix)

    @property
    def upper_bound(self) -> Bound:
        if self.max_new_tokens is None and self.max_length is not None:
            return Bound(self.max_length, after_prompt=False)
        return Bound(self.max_new_tokens or _DEFAULT_NEW_TOKENS, after_prompt=True)

    @property
    def lower_bound(self) -> Bound:
        if self.min_new_tokens is None:
            return Bound(self.min_length, after_prompt=False)
        return Bound(self.min_new_tokens, after_prompt=True)

    @property
    def longest(self) -> int:
        """The most tokens in a sequence, its prompt included."""
        return self.upper_bound.given(len(self.prompt))

    @property
    def shortest(self) -> int:
        """The length, prompt included, below which EOS is banned."""
        return self.lower_bound.given(len(self.prompt))

    @property
    def beams(self) -> int:
        """How many sequences run side by side for one input: beams, or independent samples."""
        are_samples = self.do_sample and self.num_beams == 1
        return self.num_return_sequences if are_samples else self.num_beams

    @property
    def trie(self) -> "Choices | None":
        """The `choices`, as they are kept."""
        return self.choices  # type: ignore[return-value]

    @property
    def pattern(self) -> "Automaton | None":
        """What the output must match: the `regex` or the `json_schema`."""
        return self.regex or self.json_schema

    @property
    def automata(self) -> list["Automaton"]:
        return [automaton for automaton in (self.pattern, self.stop) if automaton]

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return self.stop.stops if self.stop else ()

    @property
    def forces_bos(self) -> bool:
        """Whether the first generated token is forced. After a `decoder_prefix` it is not."""
        return self.forced_bos_token_id is not None and not self.decoder_prefix

    @property
    def needed_tokens(self) -> int:
        """How many new tokens the required phrases or the longest choice need, with BOS and EOS."""
        own = self.trie.longest if self.trie else sum(map(len, self.required_phrases))
        return own and own + self.forces_bos + bool(self.eos_token_id or self.forced_eos_token_id)

    def check_fits(self, vocab_size: int, positions: int, prompt_length: int = 0) -> None:
        """Raise unless a model of this size can honour the options, after such a prompt."""
        for name, default, rule in _RULES:
            ids = () if (value := getattr(self, name)) is default else rule.ids(value)
            if ids and max(ids) >= vocab_size:
                raise JaxbartError(
                    f"{name} holds the id {max(ids)}, outside the model's vocabulary; "
                    f"use ids from 0 to {vocab_size - 1}."
                )
        if any(len(automaton.column_of) != vocab_size for automaton in self.automata):
            raise JaxbartError("These options are for another vocabulary; use this model's own.")
        if self.pattern and self.pattern.column_of[list(as_ids(self.eos_token_id))].any():
            raise JaxbartError(
                "An eos_token_id has text of its own, which the pattern may not allow; use only "
                "special tokens as EOS."
            )
        prompt_length = prompt_length or len(self.prompt)
        longest = self.upper_bound.given(prompt_length)
        if longest <= prompt_length:
            raise JaxbartError(
                f"the prompt fills max_length ({longest}); raise it, or set max_new_tokens."
            )
        self._check_constraints_fit(longest - prompt_length)
        # The last token is never fed back, so it needs no position.
        if longest > positions + 1:
            raise JaxbartError(
                f"The output could reach {longest:,} tokens, but the model has {positions:,} "
                "positions; lower max_length or max_new_tokens."
            )

    def _check_search(self) -> None:
        for name in () if self.do_sample else SAMPLING_FILTERS:
            if _is_traced(value := getattr(self, name)) or value != getattr(Options, name):
                raise JaxbartError(f"{name} only affects sampling; set do_sample as well.")
        if self.num_return_sequences > self.beams:
            raise JaxbartError(
                f"num_return_sequences ({self.num_return_sequences}) exceeds num_beams "
                f"({self.num_beams}); raise num_beams, or sample with one beam."
            )
        if self.length_alpha is not None and self.length_penalty != 1:
            raise JaxbartError("length_alpha replaces length_penalty; set only one of them.")
        if (self.num_beam_groups > 1) != (self.diversity_penalty > 0):
            raise JaxbartError(
                "Diverse beam search needs num_beam_groups above 1 and diversity_penalty above 0; "
                "set both, or neither."
            )
        if self.num_beam_groups > 1 and self.do_sample:
            raise JaxbartError("Groups of beams do not sample; leave out one of the two.")
        if self.num_beams % self.num_beam_groups:
            raise JaxbartError(
                f"num_beams ({self.num_beams}) must be a multiple of num_beam_groups "
                f"({self.num_beam_groups}); change one of them."
            )

    def _check_constraints(self) -> None:
        phrases, ends = self.required_phrases, set(as_ids(self.eos_token_id))
        if len(forms := [name for name in FORMS if getattr(self, name)]) > 1:
            raise JaxbartError(f"{forms[0]} and {forms[1]} both describe the output; give one.")
        if forms and not ends:
            raise JaxbartError(f"With {forms[0]}, a token must end the output; set eos_token_id.")
        if self.trie and not ends.isdisjoint(self.trie.ids):
            raise JaxbartError("One of the choices holds the EOS token; remove that token.")
        if not phrases:
            return
        self.check_can_require_phrases()
        if len(phrases) > MOST_PHRASES or max(map(len, phrases)) > LONGEST_PHRASE:
            raise JaxbartError(
                f"An input may have {MOST_PHRASES} required_phrases of {LONGEST_PHRASE} tokens "
                "each; give fewer or shorter ones."
            )
        if banned := (ends | set(self.suppress_tokens)).intersection(RUNS.ids(phrases)):
            raise JaxbartError(
                f"required_phrases hold the id {min(banned)}, which is an EOS or one of "
                "suppress_tokens; remove it from one of them."
            )

    def check_can_require_phrases(self) -> None:
        """Raise unless this is a search that can place required phrases."""
        is_bound = self.trie or self.pattern or self.stop_strings
        if self.num_beams == 1 or self.do_sample or self.num_beam_groups > 1 or is_bound:
            raise JaxbartError(
                "required_phrases need a plain beam search; set num_beams to 2 or more, and leave "
                "out do_sample, num_beam_groups, choices, regex, json_schema, stop and streaming."
            )

    def _check_lengths(self) -> None:
        if self.longest <= len(self.prompt):
            raise JaxbartError(
                f"The start token and decoder_prefix already fill max_length ({self.longest}); "
                "raise it, or set max_new_tokens."
            )
        if self.shortest > self.longest:
            raise JaxbartError(
                f"The minimum length ({self.shortest}) exceeds the maximum ({self.longest}); lower "
                "min_length or min_new_tokens, or raise max_length or max_new_tokens."
            )
        self._check_constraints_fit(self.longest - len(self.prompt))

    def _check_constraints_fit(self, new_tokens: int) -> None:
        if self.needed_tokens > new_tokens:
            subject = "The longest of the choices needs" if self.trie else "required_phrases need"
            raise JaxbartError(
                f"{subject} {self.needed_tokens:,} tokens, and the output may have only "
                f"{new_tokens:,}; raise max_new_tokens or max_length."
            )


DECLARED = [option for option in fields(Options) if option.init]
_RULES: list[tuple[str, Any, Rule]] = [
    (option.name, option.default, option.metadata["rule"]) for option in DECLARED
]
SAMPLING_FILTERS = tuple(
    x.name for x in DECLARED if x.metadata["group"] == SAMPLING and x.name != "do_sample"
)
