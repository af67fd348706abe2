"""The keys of config.json that recent families share: rotary positions and sliding windows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxbart.config import Config, Side
from jaxbart.errors import (
    JaxbartError,
    is_list_of,
    is_number,
    require,
    require_choice,
    require_integer,
)

FULL, SLIDING = "full_attention", "sliding_attention"
# Any model's config may have these keys, and `transformers` then computes something else.
ASSUMED = dict.fromkeys(("attention_chunk_size", "per_layer_config", "quantization_config"))

# For each `rope_type`: its keys -> our field.
_FACTOR = {"factor": "rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_RAMP = _FACTOR | {_ORIGINAL: "rotary_original_positions"}
_ROPE_KEYS = {
    "default": {},
    "linear": _FACTOR,
    "dynamic": _FACTOR,
    "llama3": _RAMP
    | {"low_freq_factor": "rotary_low_turns", "high_freq_factor": "rotary_high_turns"},
    "yarn": _RAMP
    | {
        "beta_slow": "rotary_low_turns",
        "beta_fast": "rotary_high_turns",
        "attention_factor": "rotary_magnitude",
    },
}
_ROPE_ASSUMED = {"partial_rotary_factor": 1, "truncate": True}


def rope_parameters(stored: Mapping[str, Any]) -> dict[str, Any]:
    """As `transformers` 5 has them. Earlier versions wrote `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    require(isinstance(rope := stored.get(key) or {}, dict), key, rope, "an object")
    has_ramp = rope.get("rope_type", rope.get("type")) in ("llama3", "yarn")
    if has_ramp and stored.get(_ORIGINAL) is not None:  # Unlike the next two, it wins from the top.
        rope = rope | {_ORIGINAL: stored[_ORIGINAL]}
    return {x: stored[x] for x in ("rope_theta", "partial_rotary_factor") if x in stored} | rope


def read_rotary(parameters: Mapping[str, Any], positions: Any) -> dict[str, Any]:
    """Our `rotary_*` fields, for a model with that many `positions`."""
    rope = {key: value for key, value in parameters.items() if value is not None}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    require_choice("rope_type", kind, _ROPE_KEYS)
    for key, value in _ROPE_ASSUMED.items():
        require((found := rope.pop(key, value)) == value, key, found, repr(value))
    keys = {"rope_theta": "rotary_base", **_ROPE_KEYS[kind]}
    for key, value in rope.items():
        if key not in keys and not (kind == "yarn" and key in ("mscale", "mscale_all_dim")):
            raise JaxbartError(
                f"jaxbart does not implement {key} with the rope_type {kind!r}; remove that key "
                "if the model can do without it."
            )
        require(is_number(value) and value >= 0, key, value, "a number, at least 0")
    if kind != "default" and not rope.get("factor"):
        raise JaxbartError(f"The rope_type {kind!r} needs a factor above 0; add one.")
    if kind in ("llama3", "yarn"):
        rope.setdefault(_ORIGINAL, positions)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = math.log(max(rope["factor"], 1)) / 10
        magnitude = (1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth)
        rope.setdefault("attention_factor", magnitude)
    fields = {ours: rope[key] for key, ours in keys.items() if key in rope}
    return fields | {"rotary_scaling": "none" if kind == "default" else kind}


def write_rotary(config: Config) -> dict[str, Any]:
    """The `rope_parameters`."""
    kind = "default" if config.rotary_scaling == "none" else config.rotary_scaling
    rope = {key: x for key, ours in _ROPE_KEYS[kind].items() if (x := getattr(config, ours))}
    required = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    return {"rope_type": kind, "rope_theta": config.rotary_base} | required | rope


def rotary_keys(config: Config) -> dict[str, Any]:
    """In both spellings, since `transformers` 4 would ignore `rope_parameters`."""
    rope = write_rotary(config)
    scaling = {} if config.rotary_scaling == "none" else {"rope_scaling": rope}
    return {"rope_parameters": rope, "rope_theta": config.rotary_base} | scaling


def read_windows(
    stored: Mapping[str, Any], layers: int, usual: Sequence[bool], window: int
) -> tuple[int, ...]:
    """The shortest pattern that gives `window` to each layer whose type is "sliding_attention".

    `usual` says which layers slide if there are no `layer_types`.
    """
    kinds = stored.get("layer_types") or [SLIDING if slides else FULL for slides in usual]
    are_known = is_list_of(kinds, lambda kind: kind in (FULL, SLIDING)) and len(kinds) == layers
    require(are_known, "layer_types", kinds, f"{FULL!r} or {SLIDING!r} for each of {layers} layers")
    if SLIDING not in kinds:
        return ()
    if not window:
        raise JaxbartError(f"layer_types has {SLIDING!r}, but no sliding_window is in use.")
    period = next(size for size in range(1, layers + 1) if kinds[size:] == kinds[:-size])
    return tuple(window if kind == SLIDING else 0 for kind in kinds[:period])


def write_windows(config: Config, side: Side) -> tuple[list[str], int]:
    """The `layer_types`, and the window of the sliding layers, which is 0 if there are none."""
    windows = [config.window(side, layer) for layer in range(config.stack(side).layers)]
    return [SLIDING if window else FULL for window in windows], max(windows, default=0)


def whole_number(stored: Mapping[str, Any], key: str, default: int, least: int = 1) -> int:
    """For a key that is computed with before `Config` checks it."""
    require_integer(key, value := stored.get(key, default), least, 2**20)
    return value


def require_equal(stored: Mapping[str, Any], key: str, other: str, default: Any) -> None:
    """For two keys that are one field of `Config`."""
    found, wanted = stored.get(key, default), stored.get(other, default)
    require(found == wanted, key, found, f"the same as {other} ({wanted!r})")
