"""The special tokens that a model expects around one text or a pair."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxbart.errors import JaxbartError
from jaxbart.tokenize.splitters import Compiled, Description

TEXT, LANGUAGE = -1, -2  # They stand where a text's ids go, and its language's.
Template = Sequence[tuple[int, int]]  # Each token id with its type id.


class Wrapped(NamedTuple):
    """One text's ids, or a pair's, with the special tokens that the model expects around them."""

    ids: list[int]
    types: list[int]
    last_start: int  # Where the last of the texts begins.


def parse_template(template: str, role_ids: Mapping[str, int]) -> Template:
    """Read, for example, "cls A sep B:1 sep:1": roles and texts, with type ids other than 0."""
    ids = {"A": TEXT, "B": TEXT, "language": LANGUAGE}
    ids |= {role.removesuffix("_token"): id for role, id in role_ids.items()}
    parts = [part.partition(":") for part in template.split()]
    for missing in {name for name, _, _ in parts} - ids.keys():
        raise JaxbartError(f"it needs a {missing}_token; name one in tokenizer_config.json.")
    return [(ids[name], int(type_id or 0)) for name, _, type_id in parts]


def observed_template(tokenizer: Compiled, texts: int) -> Template:
    """What a `tokenizer.json`'s own post-processor puts around that many texts."""
    *others, last = tokenizer.encode("a").ids
    encoding = tokenizer.encode(*["a"] * texts, wrapped=True)
    return [
        (TEXT if id == last else id, type_id)
        for id, type_id in zip(encoding.ids, encoding.type_ids, strict=True)
        if id not in others
    ]


def post_processor(
    single: Template, pair: Template, name: Callable[[int], str | None]
) -> Description:
    """Templates without a language, as a `tokenizer.json` has them. `name` spells an id."""

    def listed(template: Template) -> list[Description]:
        texts = iter("AB")
        return [
            {"Sequence": {"id": next(texts), "type_id": type_id}}
            if id == TEXT
            else {"SpecialToken": {"id": name(id), "type_id": type_id}}
            for id, type_id in template
        ]

    names = {id: name(id) for id, _ in (*single, *pair) if id != TEXT}
    return {
        "type": "TemplateProcessing",
        "single": listed(single),
        "pair": listed(pair),
        "special_tokens": {x: {"id": x, "ids": [id], "tokens": [x]} for id, x in names.items()},
    }


def fill_template(
    template: Template, texts: Sequence[Sequence[int]], language_id: int | None
) -> Wrapped:
    ids, types, last_start = list[int](), list[int](), 0
    waiting = iter(texts)
    for id, type_id in template:
        if id == TEXT:
            last_start = len(ids)
            ids += next(waiting)
        elif id != LANGUAGE:
            ids.append(id)
        elif language_id is not None:
            ids.append(language_id)
        types += [type_id] * (len(ids) - len(types))
    return Wrapped(ids, types, last_start)


def reframed(wrapped: Wrapped, length: int, start: int | None, ends: Sequence[int]) -> Wrapped:
    """A wrapped text of that `length`, as the labels of a decoder that begins with `start`.

    Whether the template or the text has them, no opening token comes twice, and an EOS comes once.
    """
    first, end = wrapped.last_start, wrapped.last_start + length
    opening, text, closing = wrapped.ids[:first], wrapped.ids[first:end], wrapped.ids[end:]
    if opening and text[:first] == opening:
        text = text[first:]
    if opening[:1] == [start]:
        opening = opening[1:]
    own_end = [text.pop()] if text and text[-1] in ends else []
    if not set(closing) & set(ends):
        closing = own_end or [*closing, *ends[:1]]
    ids = opening + text + closing
    return Wrapped(ids, [0] * len(ids), len(opening))
