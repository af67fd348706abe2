"""Turn one input into ids that the model can take, or say why it cannot."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxbart.errors import JaxbartError, TruncationWarning, blamed_on, is_integer, is_list_of
from jaxbart.functional.checks import check_ids
from jaxbart.tasks.runtime import Runtime
from jaxbart.tokenize.sentences import even_parts
from jaxbart.tokenize.tokenizer import Tokenizer, Wrapped

Source = str | Sequence[int]
Long = Literal["error", "truncate", "chunk"]
CUT_OR_REFUSE = ("error", "truncate")


def checked_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise JaxbartError(f"{name} must be text, not {text!r:.40}.")
    if not text.strip():
        raise JaxbartError(f"{name} is empty; give it some text, or remove it.")
    return text


def checked_pair(pair: Any, name: str, meaning: str) -> tuple[str, str]:
    if not (isinstance(pair, list | tuple) and len(pair) == 2):
        raise JaxbartError(f"{name} must be a pair, {meaning}, not {pair!r:.40}.")
    return checked_text(pair[0], name), checked_text(pair[1], name)


def words_of(tokenizer: Tokenizer, text: Any, name: str) -> list[int]:
    checked_text(text, name)
    with blamed_on(name):
        return tokenizer.words(text)


def excess_to_cut(length: int, limit: int, name: str, long: Long, end: str = "last") -> int:
    """How many tokens to drop, with a warning, if the caller allows that."""
    if length <= limit:
        return 0
    if long != "truncate":
        raise JaxbartError(
            f"{name} has {length:,} tokens, and the model reads at most {limit:,}; shorten "
            'it, or have it cut with --long truncate (in Python, long="truncate").'
        )
    message = f"{name}: cut the {end} {length - limit:,} of {length:,} tokens."
    warnings.warn(message, TruncationWarning, stacklevel=2)
    return length - limit


def fitted(runtime: Runtime, name: str, long: Long, *texts: Sequence[int]) -> Wrapped:
    """The words of one text or two within the window. It is the longer that gets cut."""
    tokenizer, kept = runtime.tokenizer, [list(text) for text in texts]
    for _ in range(excess_to_cut(len(tokenizer.wrap(*kept).ids), runtime.window, name, long)):
        max(kept, key=len).pop()
    tokens = tokenizer.wrap(*kept)
    check_ids(np.asarray(tokens.ids), runtime.config, name)
    return tokens


def source_parts(
    runtime: Runtime, source: Source, name: str, long: Long, prefix: str = ""
) -> list[list[int]]:
    """An encoder's input: one part, unless `long` is "chunk". Each begins with `prefix`."""
    ids, window = _ids(runtime, source, name, prefix), runtime.window
    if len(ids) > window and long == "chunk" and isinstance(source, str):
        tokenizer = runtime.tokenizer
        opening = tokenizer.words(prefix.rstrip())
        texts = even_parts(source, tokenizer, max(tokenizer.room(window) - len(opening), 1))
        return [fitted(runtime, name, long, opening + text).ids for text in texts]
    if excess_to_cut(len(ids), window, name, long):
        ids = ids[: window - 1] + ids[-1:]  # The model expects its closing token.
    check_ids(np.asarray(ids), runtime.config, name)
    return [ids]


def prompt_ids(
    runtime: Runtime, source: Source, name: str, long: Long, limit: int, ending: Sequence[int] = ()
) -> list[int]:
    """A decoder's prompt. A cut takes its beginning, because the output continues its end."""
    ids = [*_ids(runtime, source, name, ""), *ending]
    if len(ids) > limit and limit < runtime.window:
        name += ", which must leave room for the output,"
    ids = ids[excess_to_cut(len(ids), limit, name, long, "first") :]
    check_ids(np.asarray(ids), runtime.config, name)
    return ids


def _ids(runtime: Runtime, source: Any, name: str, prefix: str) -> list[int]:
    if isinstance(source, str):
        text = prefix + checked_text(source, name)
        return runtime.tokenizer.wrap(words_of(runtime.tokenizer, text, name)).ids
    if not is_list_of(source, is_integer):
        raise JaxbartError(f"{name} must be text or a list of token ids, not {source!r:.40}.")
    return [int(id) for id in source]
