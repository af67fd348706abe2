"""Where `regex`, `json_schema` and `stop` meet the model's tokenizer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from jaxbart.decoding.automaton import Automaton
from jaxbart.errors import is_list_of, require
from jaxbart.structured.stops import LONGEST_STOP, MOST_STOPS
from jaxbart.structured.token_automata import Vocabulary, for_pattern, for_stops
from jaxbart.tasks.base.runtime import Runtime


def as_automata(runtime: Runtime, asked: Mapping[str, Any]) -> dict[str, Automaton | None]:
    """Those of the three options that were given, as `Options` takes them."""
    has_pattern = any(asked.get(name) is not None for name in ("regex", "json_schema"))
    for_stop = partial(_for_stops, has_pattern=has_pattern)
    makers: dict[str, Any] = {"regex": _for_regex, "json_schema": _for_schema, "stop": for_stop}
    given = (name for name in makers if not isinstance(asked.get(name), Automaton | None))
    return {name: makers[name](runtime, asked[name]) for name in given}


def _for_regex(runtime: Runtime, pattern: Any) -> Automaton:
    from jaxbart.structured.patterns import translate  # Late, since `regex` is slow to import.

    return for_pattern(translate(pattern, "regex").expression, "regex", _vocabulary(runtime))


def _for_schema(runtime: Runtime, schema: Any) -> Automaton:
    from jaxbart.structured.schemas import schema_expression

    return for_pattern(schema_expression(schema), "json_schema", _vocabulary(runtime))


def _for_stops(runtime: Runtime, given: Any, has_pattern: bool) -> Automaton | None:
    stops = [given] if isinstance(given, str) else given
    are_short = is_list_of(
        stops, lambda stop: isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP
    )
    expected = f"a text of 1 to {LONGEST_STOP} characters, or a list of up to {MOST_STOPS}"
    require(are_short and len(stops) <= MOST_STOPS, "stop", given, expected)
    if len(stops) == 0:
        return None
    tokenizer, vocabulary = runtime.tokenizer, _vocabulary(runtime)
    uncleaned = (text for stop in stops for text in tokenizer.before_cleaning(stop))
    spelt = frozenset(stops if has_pattern else uncleaned)  # A pattern's text is not cleaned.
    if (unknown := tokenizer.unknown_id) is not None:  # A pattern bans it, but a text may show it.
        shown = {unknown: tokenizer.decode([unknown]).encode()}
        spellings = (shown.get(id, own) for id, own in enumerate(vocabulary.spellings))
        vocabulary = vocabulary._replace(spellings=tuple(spellings))
    return for_stops(tuple(map(str, stops)), spelt, vocabulary)


def _vocabulary(runtime: Runtime) -> Vocabulary:
    tokenizer, size = runtime.output_tokenizer, runtime.config.vocab_size
    spellings = tokenizer.spellings[:size] + (b"",) * (size - len(tokenizer.spellings))
    return Vocabulary(spellings, tokenizer.drops_opening_space)
