"""Where a call's keywords become `Options`, with the checkpoint's defaults and texts as ids."""

import functools
import unicodedata
from collections.abc import Mapping
from typing import Any

from jaxbart.decoding import Options
from jaxbart.decoding.choices import Choices
from jaxbart.decoding.defaults import has_items, resolve_options
from jaxbart.decoding.options import as_ids
from jaxbart.errors import JaxbartError, is_list_of, require
from jaxbart.tasks.base.runtime import SUMMARIES, Runtime
from jaxbart.tasks.generating.automata import as_automata
from jaxbart.tokenize.tokenizer import Tokenizer


def options_for(runtime: Runtime, task: str | None, asked: Mapping[str, Any]) -> Options:
    """The checkpoint's defaults, then its `task_specific_params[task]`, then what is `asked`."""
    runtime.require_head("generate", "language")
    config = runtime.config
    if task == SUMMARIES and not config.has_encoder:
        raise JaxbartError(
            "This model continues a text and cannot summarise it; use generate, or a model such as "
            "facebook/bart-large-cnn."
        )
    inherited = runtime.settings.options | runtime.task_settings(task)
    inherited.pop("prefix", None)
    if not config.has_encoder:
        inherited["decoder_start_token_id"] = 0  # Each prompt takes its place.
    forced_bos = {**inherited, **asked}.get("forced_bos_token_id")
    asked = {**asked, **_texts_as_ids(runtime, asked, forced_bos), **as_automata(runtime, asked)}
    # An encoder-decoder answers its input and stops. A decoder alone, as GPT-2 is, just goes on.
    window = min(runtime.window, config.max_position_embeddings) if config.has_encoder else None
    options = resolve_options(inherited, asked, window, config.max_position_embeddings)
    options.check_fits(config.vocab_size, config.max_position_embeddings)
    return options


def phrase_ids(tokenizer: Tokenizer, phrase: str) -> list[int]:
    """The ids that a phrase has in the middle of a sentence."""
    target, phrase = tokenizer.target, phrase.strip()
    require(bool(phrase), "A required phrase", phrase, "some text")
    space = "" if unicodedata.east_asian_width(phrase[0]) == "W" else " "  # As in Chinese.
    ids = target.text_ids(f"a{space}{phrase}")[len(target.text_ids("a")) :]
    if target.unknown_id in ids:
        raise JaxbartError(
            f"The model's vocabulary cannot spell the phrase {phrase!r:.80}; respell it, or give "
            "it to translate in a glossary."
        )
    return ids


def _texts_as_ids(runtime: Runtime, asked: Mapping[str, Any], forced_bos: Any) -> dict[str, Any]:
    """Those of the options that were given as text."""
    found: dict[str, Any] = {}
    prefix, phrases, choices = map(asked.get, ("decoder_prefix", "required_phrases", "choices"))
    for name, value in (("required_phrases", phrases), ("choices", choices)):
        require(not isinstance(value, str), name, value, "a list, even of one text")
    if isinstance(prefix, str):
        ids = runtime.tokenizer.target.text_ids(prefix)
        found["decoder_prefix"] = [*as_ids(forced_bos), *ids] if ids else []
    if isinstance(phrases, list | tuple):
        found["required_phrases"] = [
            phrase_ids(runtime.tokenizer, x) if isinstance(x, str) else x for x in phrases
        ]
    if has_items(choices) and is_list_of(choices, lambda choice: isinstance(choice, str)):
        is_opened = not runtime.config.has_encoder or forced_bos is not None or has_items(prefix)
        opening = [] if is_opened else runtime.settings.framed(runtime.tokenizer.target).opening
        found["choices"] = _text_choices(
            runtime.tokenizer, tuple(map(str, asked["choices"])), tuple(opening)
        )
    return found


@functools.lru_cache(maxsize=2)  # A long list takes seconds, and is mostly used again.
def _text_choices(
    tokenizer: Tokenizer, texts: tuple[str, ...], opening: tuple[int, ...]
) -> Choices:
    """Each choice begins with the `opening`, as a target does in training."""
    target, by_ids = tokenizer.target, dict[tuple[int, ...], str]()
    for text in texts:
        ids = target.text_ids(text)
        require(bool(ids), "Each of the choices", text, "some text")
        if (other := by_ids.setdefault((*opening, *ids), text)) != text:
            raise JaxbartError(
                f"The model reads the choices {other!r:.60} and {text!r:.60} as the same tokens, "
                "so it cannot choose between them; remove or respell one."
            )
    return Choices(list(by_ids), by_ids)
