"""The automata, walked at random on the host, against `re` and `jsonschema`."""

import json
import re
from datetime import datetime
from fractions import Fraction
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxbart import JaxbartError
from jaxbart.decoding.automaton import MAY_END, SILENT, SINK, START
from jaxbart.structured.numbers import Limit, numbers_between
from jaxbart.structured.patterns import translate
from jaxbart.structured.schemas import schema_expression
from jaxbart.structured.stops import before_stop
from jaxbart.structured.token_automata import Vocabulary, for_pattern, for_stops
from tests.structured.schemas import SCHEMAS

PIECES = (b"", b"ab", b" a", b'",', b'": "', b"12", b'"}', b"\xa9a", b"true")
BYTES = Vocabulary((*(bytes([byte]) for byte in range(256)), *PIECES), False)


def for_schema(schema):
    return for_pattern(schema_expression(schema), "json_schema", BYTES)


def for_regex(pattern, vocabulary=BYTES):
    return for_pattern(translate(pattern, "regex").expression, "regex", vocabulary)


def row_of(automaton, state):
    return automaton.table[state * automaton.columns :][: automaton.columns]


def state_after(automaton, tokens):
    state = START
    for column in automaton.column_of[list(tokens)]:
        state = state if column == SILENT else int(row_of(automaton, state)[column])
    return state


def accepts(automaton, text):
    return row_of(automaton, state_after(automaton, text.encode()))[MAY_END] != SINK


def random_texts(automaton, count=20, vocabulary=BYTES):
    """Each next state is equally likely, so that strings do end."""
    random = np.random.default_rng(0)
    for _ in range(count):
        state, text = START, b""
        while True:
            targets = (row := row_of(automaton, state))[automaton.column_of]
            if row[MAY_END] != SINK and (not targets.any() or random.random() < 0.3):
                break
            state = int(random.choice(np.unique(targets[targets != SINK])))
            text += vocabulary.spellings[random.choice(np.flatnonzero(targets == state))]
        yield text.decode()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    weight: float = pydantic.Field(gt=0, le=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    born: datetime | None = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    place: tuple[int, bool]
    neighbour: "Home | None" = None


@given(SCHEMAS)
@example({})
@example({"enum": [1, 12, 1.5, "1", True], "type": "integer"})
@example({"properties": {"a": {}, "b": False, "c": {"$ref": "#"}}, "required": ["a"]})
@example({"oneOf": [{"type": "null"}, {"type": "array", "items": False}]})
def test_whatever_a_schemas_automaton_accepts_is_valid(schema):
    draft = jsonschema.Draft202012Validator
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    for text in random_texts(for_schema(schema)):
        validator.validate(json.loads(text))


def test_a_pydantic_model_parses_what_its_automaton_accepts_and_the_reverse():
    automaton = for_schema(Home)
    homes = list(map(Home.model_validate_json, random_texts(automaton, 60)))
    assert {type(home.pet) for home in homes} == {Cat, Dog}
    assert any(home.neighbour and home.neighbour.neighbour for home in homes)
    home = Home(pet=Cat(kind="cat", weight=0.25), place=(-12, True))
    assert accepts(automaton, home.model_dump_json())
    assert accepts(automaton, json.dumps(home.model_dump(exclude_none=True)))


LIMITS = st.builds(Limit, st.integers(-1200, 1200).map(lambda x: Fraction(x, 8)), st.booleans())


@given(LIMITS, LIMITS, st.booleans())
def test_the_numbers_are_exactly_those_within_the_limits(low, high, whole):
    pattern = re.compile("|".join(numbers_between([low], [high], whole=whole)) or "(?!)")
    for text in [*map(str, range(-160, 160)), *(f"{x / 8:.3f}" for x in range(-1250, 1250))]:
        value = Fraction(text)
        is_above = value > low.value or (value == low.value and not low.is_exclusive)
        is_below = value < high.value or (value == high.value and not high.is_exclusive)
        assert bool(pattern.fullmatch(text)) == (
            is_above and is_below and not (whole and "." in text)
        )


@pytest.mark.parametrize(
    "pattern",
    [
        "1|12|123",
        "a*",
        r"^(?:\d+?|é)b$",
        r"[^\d\s]\S\W?",
        "(?i)a[^b]",
        r"(?s)a.\Z",
        r"[\w-]{1,2}1?",
    ],
)
def test_a_patterns_automaton_agrees_with_re(pattern):
    automaton = for_regex(pattern)
    assert all(re.fullmatch(pattern, text) for text in random_texts(automaton))
    characters = ["", *"aAb123 -\n"]
    for text in {x + y + z for x in characters for y in characters for z in characters}:
        assert accepts(automaton, text) == bool(re.fullmatch(pattern, text)), text


def test_no_token_leads_where_the_vocabulary_cannot_go_on():
    vocabulary = Vocabulary((b"a", b"b", b" ", b" c"), drops_opening_space=True)
    texts = set(random_texts(for_regex("a+z|b|c", vocabulary), 40, vocabulary))
    assert texts == {"b", " b", " c"}
    with pytest.raises(JaxbartError, match=r"cannot spell any text that fits regex, such as 'az'"):
        for_regex("a+z", vocabulary)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"multipleOf": 3}}}, r"\['properties'\]\['a'\] has 'multipleOf'"),
        ({"anyOf": [{}], "type": "null"}, "'type' beside anyOf"),
        ({"allOf": [{}, {}]}, "merge them"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "may overlap"),
        ({"$ref": "other.json#/a"}, "a place in this schema"),
        ({"$ref": "#"}, "requires itself"),
        ({"type": "integer", "minimum": 0.1, "maximum": 0.9}, "No value fits"),
        ({"type": "text"}, "one of string"),
        ({"format": "ipv6"}, "one of date"),
        ({"pattern": "a+", "maxLength": 3}, "in one pattern"),
        ({"pattern": "(?=a)"}, "lookahead"),
        ({"pattern": "("}, "no regular expression"),
        ({"required": ["a"]}, "a list of its properties"),
        ({"maxItems": -1}, "from 0 up"),
        ({"const": float("nan")}, "not JSON"),
        ({"properties": {str(x): {"$ref": "#"} for x in range(30)}}, "make it simpler"),
        ({"pattern": "[ab]*a[ab]{40}"}, "past the limit of 32,767 states or 3 seconds"),
        ('{"type": "null"}', "a dictionary or a pydantic model"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, message):
    with pytest.raises(JaxbartError, match=message):
        for_schema(schema)


def test_a_table_past_the_limit_is_refused():
    runs = Vocabulary(tuple(b"a" * length for length in range(1, 2000)), False)
    with pytest.raises(JaxbartError, match="8,388,608 entries"):
        for_regex("a{1,9000}", runs)


TEXTS = st.text("abé", min_size=1, max_size=4)


@given(st.lists(TEXTS, min_size=1, max_size=8), st.lists(TEXTS, min_size=1, max_size=4))
def test_the_automaton_a_stream_and_the_whole_text_agree_on_the_first_stop(pieces, stops):
    vocabulary = Vocabulary(tuple(piece.encode() for piece in pieces), False)
    automaton = for_stops(tuple(stops), frozenset(stops), vocabulary)
    whole = before_stop("".join(pieces), stops)
    assert not any(stop in whole for stop in stops)
    for count in range(len(pieces) + 1):
        text = "".join(pieces[:count])
        assert (state_after(automaton, range(count)) == SINK) == any(x in text for x in stops)
        assert whole.startswith(before_stop(text, stops, partial=True))
