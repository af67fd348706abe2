"""Turn one input into ids that the model can take, or say why it cannot."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbart.errors import JaxbartError, TruncationWarning, blamed_on, is_integer, is_list_of
from jaxbart.layers.tokens import check_frames, check_ids
from jaxbart.tasks.base.arguments import Long
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tokenize.sentences import even_parts
from jaxbart.tokenize.tokenizer import Wrapped

Source = str | Sequence[int]
CUT_OR_REFUSE = ("error", "truncate")
# Tokenising takes about 100 bytes a character, so a huge text is judged by a sample of this length.
_SAMPLE = 100_000
_REMEDY = 'shorten it, or have it cut with --long truncate (in Python, long="truncate")'


def checked_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise JaxbartError(f"{name} must be text, not {text!r:.40}.")
    if not text or text.isspace():
        raise JaxbartError(f"{name} is empty; give it some text, or remove it.")
    return text


def checked_pair(pair: Any, name: str, meaning: str) -> tuple[str, str]:
    if not (isinstance(pair, list | tuple) and len(pair) == 2):
        raise JaxbartError(f"{name} must be a pair, {meaning}, not {pair!r:.40}.")
    return checked_text(pair[0], name), checked_text(pair[1], name)


def ids_of(
    runtime: Runtime, text: Any, name: str, long: Long = "error", *, keep_end: bool | None = None
) -> list[int]:
    """A text's ids, without special tokens. A huge text is refused or cut before it is tokenised.

    Args:
        runtime: has the tokenizer and the maximum length.
        text: what the user gave.
        name: what errors and warnings call the text.
        long: what may be done to a text that is too long. With "chunk", all its ids are returned.
        keep_end: whether to truncate from the beginning. By default the tokenizer decides.
    """
    checked_text(text, name)
    tokenizer = runtime.tokenizer
    keep_end = tokenizer.cuts_start if keep_end is None else keep_end
    with blamed_on(name):
        if long == "chunk" or not (ids := overflowing_sample(runtime, text, from_end=keep_end)):
            return tokenizer.text_ids(text)
    if long != "truncate":
        raise JaxbartError(
            f"{name} has {len(text):,} characters, far more than the {runtime.window:,} tokens "
            f"that the model reads; {_REMEDY}."
        )
    kept, end = tokenizer.text_limit(runtime.window), "last" if keep_end else "first"
    message = f"{name}: cut all but the {end} {kept:,} tokens of its {len(text):,} characters."
    warnings.warn(message, TruncationWarning, stacklevel=2)
    return ids[-kept:] if keep_end else ids[:kept]


def overflowing_sample(runtime: Runtime, text: str, *, from_end: bool = False) -> list[int]:
    """The ids of one end of a huge text, if they exceed twice the maximum length; else none."""
    if len(text) <= _SAMPLE:
        return []
    ids = runtime.tokenizer.text_ids(text[-_SAMPLE:] if from_end else text[:_SAMPLE])
    return ids if len(ids) > 2 * runtime.window else []


def excess_to_cut(length: int, limit: int, name: str, long: Long, end: str = "last") -> int:
    """How many tokens to drop, with a warning, if the caller allows that."""
    if length <= limit:
        return 0
    if long != "truncate":
        raise JaxbartError(
            f"{name} has {length:,} tokens, and the model reads at most {limit:,}; {_REMEDY}."
        )
    message = f"{name}: cut the {end} {length - limit:,} of {length:,} tokens."
    warnings.warn(message, TruncationWarning, stacklevel=2)
    return length - limit


def fitted(runtime: Runtime, name: str, long: Long, *texts: Sequence[int]) -> Wrapped:
    """One text or a pair with special tokens, within the maximum length. The longer one is cut."""
    tokenizer, lengths = runtime.tokenizer, [len(text) for text in texts]
    tokens, end = tokenizer.wrap(*texts), "first" if tokenizer.cuts_start else "last"
    if excess := excess_to_cut(len(tokens.ids), runtime.window, name, long, end):
        # As in `transformers`, on a tie the text that was longer keeps the extra token.
        shorter_first = sorted(range(len(texts)), key=lengths.__getitem__)
        for _ in range(excess):
            lengths[max(shorter_first, key=lengths.__getitem__)] -= 1
        tokens = tokenizer.wrap(
            *(
                text[len(text) - kept :] if tokenizer.cuts_start else text[:kept]
                for text, kept in zip(texts, lengths, strict=True)
            )
        )
    check_ids(np.asarray(tokens.ids), runtime.config, name)
    return tokens


def source_parts(
    runtime: Runtime, source: Source, name: str, long: Long, prefix: str = ""
) -> list[list[int]]:
    """An encoder's input: one part, unless `long` is "chunk". Each begins with `prefix`."""
    if not isinstance(source, str):
        ids, window = given_ids(source, name), runtime.window
        if excess_to_cut(len(ids), window, name, long):
            ids = ids[: window - 1] + ids[-1:]  # The model expects its closing token.
        check_ids(np.asarray(ids), runtime.config, name)
        return [ids]
    tokenizer, text = runtime.tokenizer, prefix + checked_text(source, name)
    if long != "chunk":
        return [fitted(runtime, name, long, ids_of(runtime, text, name, long)).ids]
    max_length = tokenizer.text_limit(runtime.window)
    with blamed_on(name):
        parts = [overflowing_sample(runtime, text) or tokenizer.text_ids(text)]
        if len(parts[0]) > max_length:
            opening = tokenizer.text_ids(prefix.rstrip())
            parts = [
                opening + x
                for x in even_parts(source, tokenizer, max(max_length - len(opening), 1))
            ]
    return [fitted(runtime, name, long, part).ids for part in parts]


def prompt_ids(
    runtime: Runtime, source: Source, name: str, long: Long, limit: int, ending: Sequence[int] = ()
) -> list[int]:
    """A decoder's prompt. Truncation drops its beginning, because the output continues its end.

    A prompt may be blank. If it has no tokens at all, generation starts from the BOS token.
    """
    if isinstance(source, str):
        tokenizer = runtime.tokenizer
        if source.strip():
            text = ids_of(runtime, source, name, long, keep_end=True)
        else:
            text = tokenizer.text_ids(source)
        ids, _, start = tokenizer.wrap(text)
        if not (ids or ending or tokenizer.bos_id is None):
            ids = [tokenizer.bos_id]
    else:
        ids, start = given_ids(source, name), 0
    ids += ending
    if len(ids) > limit and limit < runtime.window:
        name += ", which must leave room for the output,"
    del ids[start : start + excess_to_cut(len(ids), limit, name, long, "first")]
    check_ids(np.asarray(ids), runtime.config, name)
    return ids


def given_ids(source: Any, name: str) -> list[int]:
    if not is_list_of(source, is_integer):
        raise JaxbartError(f"{name} must be text or a list of token ids, not {source!r:.40}.")
    return [int(id) for id in source]


def given_frames(runtime: Runtime, source: Any, name: str) -> np.ndarray:
    check_frames(source, runtime.config, name)
    frames = np.asarray(source)
    if frames.ndim != 2 or not np.isfinite(frames).all():
        raise JaxbartError(f"{name} must be one array [frames, features], of finite numbers.")
    return frames
