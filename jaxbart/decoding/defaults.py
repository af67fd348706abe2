"""Combine a checkpoint's default options with those that a caller asks for."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxbart.decoding.options import DECLARED, SAMPLING_FILTERS, Options
from jaxbart.errors import JaxbartError, suggestion

SUPPORTED = frozenset(option.name for option in DECLARED)

# Options of `transformers` that would change the output, each with its value that does not.
UNSUPPORTED: dict[str, Any] = {
    "begin_suppress_tokens": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_repetition_penalty": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "guidance_scale": 1.0,
    "max_time": None,
    "penalty_alpha": 0.0,
    "remove_invalid_values": False,
    "stop_strings": None,
    "token_healing": False,
    "top_h": None,
    "watermarking_config": None,
}

# `transformers` 4 wrote its own default into many checkpoints, whose authors never chose it.
_PLACEHOLDER_MAX_LENGTH = 20
_BEAMS_FOR_PHRASES = 4
_TOKENS_FOR_A_PATTERN = 256
_GROUPING = ("num_beam_groups", "diversity_penalty")
_BEAM_RANKING = ("length_penalty", "length_alpha", "early_stopping")
MAXIMA, MINIMA = ("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")
_REPEATS = ("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
_RIVALS = (MAXIMA, MINIMA, ("length_penalty", "length_alpha"))


def resolve_options(
    inherited: Mapping[str, Any],
    requested: Mapping[str, Any],
    window: int | None = None,
    positions: int = 2**30,
) -> Options:
    """What was `requested` wins, and None unsets an option.

    An inherited option that a request makes pointless is dropped, while requests that contradict
    each other are refused. Nothing that would change the output is ignored.

    Args:
        inherited: the checkpoint's options.
        requested: the caller's options.
        window: the positions of a model that ends its outputs by itself. If nothing sets a
            maximum length, it may use them all to reach its EOS.
        positions: of any model. A pattern's default length leaves half of them to the prompt.
    """
    for name in requested.keys() - SUPPORTED - UNSUPPORTED.keys():
        raise JaxbartError(
            f"There is no decoding option {name}.{suggestion(name, SUPPORTED)} "
            "docs/decoding.md lists them."
        )
    asked = {name for name, value in requested.items() if value is not None}
    merged = {
        name: value for name, value in {**inherited, **requested}.items() if value is not None
    }
    for name, neutral in UNSUPPORTED.items():
        if merged.pop(name, neutral) != neutral:
            remedy = "leave it out" if name in asked else f"pass {name}=None, or delete it there"
            origin = "" if name in asked else ", which the checkpoint's configuration sets"
            raise JaxbartError(f"jaxbart does not support the option {name}{origin}; {remedy}.")
    for name in _pointless(merged, asked) - asked:
        merged.pop(name, None)
    if "decoder_start_token_id" not in merged:
        raise JaxbartError("The model names no start token; pass decoder_start_token_id.")
    if window and is_unlimited(merged, requested) and "eos_token_id" in merged:
        merged["max_length"] = window
    elif _has_pattern(merged) and is_unlimited(merged, requested):
        merged["max_new_tokens"] = min(_TOKENS_FOR_A_PATTERN, positions // 2)
    if has_items(merged.get("required_phrases")) and "num_beams" not in asked:
        merged["num_beams"] = max(merged.get("num_beams", 1), _BEAMS_FOR_PHRASES)
    if "choices" in merged:
        merged = _for_choices(merged, asked)

    # A requested maximum beats an inherited minimum, as in `transformers`.
    minimum = {name: merged.pop(name) for name in MINIMA if name in merged.keys() - asked}
    options = Options(**merged)
    if minimum:
        probe = replace(options, **minimum, max_new_tokens=2**30)
        options = replace(options, min_length=min(probe.shortest, options.longest))
    if options.num_beams == 1 and (idle := sorted(asked.intersection(_BEAM_RANKING))):
        warnings.warn(f"{idle[0]} has no effect with one beam.", stacklevel=2)
    return options


def is_unlimited(inherited: Mapping[str, Any], requested: Mapping[str, Any]) -> bool:
    """Whether neither the checkpoint nor the caller chose a maximum length."""
    chosen = [*map(requested.get, MAXIMA), inherited.get("max_new_tokens")]
    is_placeholder = inherited.get("max_length") in (None, _PLACEHOLDER_MAX_LENGTH)
    return is_placeholder and all(limit is None for limit in chosen)


def with_required_phrases(
    options: Options, phrases: Sequence[Sequence[int]], in_order: bool
) -> Options:
    """The nearest plain beam search that requires these phrases, in place of any others."""
    unset = ("do_sample", *SAMPLING_FILTERS, *_GROUPING)
    return replace(
        options,
        **{name: getattr(Options, name) for name in unset},
        num_beams=max(options.beams, _BEAMS_FOR_PHRASES),
        required_phrases=phrases,
        phrases_in_order=in_order or options.phrases_in_order,
    )


def has_items(value: Any) -> bool:
    """Whether an option that is a list or an array is set, and not empty."""
    return hasattr(value, "__len__") and len(value) > 0


def _pointless(merged: Mapping[str, Any], asked: set[str]) -> set[str]:
    """The options that have no place in the search that was asked for."""
    pointless = {name for rivals in _RIVALS if asked.intersection(rivals) for name in rivals}
    has_phrases = has_items(merged.get("required_phrases"))
    samples = merged.get("do_sample") and ("do_sample" in asked or not has_phrases)
    if "num_beam_groups" in asked and "do_sample" not in asked and merged["num_beam_groups"] != 1:
        samples = False
    if not samples:
        pointless.update(["do_sample", *SAMPLING_FILTERS])
    elif "do_sample" in asked:
        pointless.add("num_beams")
    has_one_beam = merged.get("num_beams", 1) == 1
    has_groups = merged.get("num_beam_groups", 1) != 1 and merged.get("diversity_penalty") != 0
    if samples or has_phrases or has_one_beam or not has_groups:
        pointless.update(_GROUPING)
    if not samples and has_one_beam and "num_beams" in asked:
        pointless.add("num_return_sequences")
    if "choices" in merged:  # The checkpoint's defaults for free text would rule out some choices.
        pointless.update([*MINIMA, *MAXIMA, *_BEAM_RANKING, *_REPEATS])
    if _has_pattern(merged):  # JSON must repeat its marks, and a forced end would not be valid.
        pointless.update([*MINIMA, *_REPEATS, "forced_eos_token_id"])
    return pointless


def _has_pattern(options: Mapping[str, Any]) -> bool:
    return "regex" in options or "json_schema" in options


def _for_choices(merged: dict[str, Any], asked: set[str]) -> dict[str, Any]:
    """Unless the caller says otherwise, every choice fits, and they rank by their probability."""
    unlimited: dict[str, Any] = merged | {"max_new_tokens": 2**30}
    probe = Options(**unlimited)
    merged = merged | {"choices": probe.choices}
    if asked.isdisjoint(MAXIMA):  # One spare position, since the last may have a forced EOS.
        merged["max_new_tokens"] = probe.needed_tokens + 1
    return merged if "length_alpha" in merged else {"length_penalty": 0.0} | merged
