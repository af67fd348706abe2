"""ModernBERT."""

from collections.abc import Mapping
from typing import Any

from jaxbart.config import Config
from jaxbart.errors import require, require_choice
from jaxbart.hub.families import modern
from jaxbart.hub.families.bert import encoder_classes
from jaxbart.hub.families.modern import FULL, SLIDING
from jaxbart.hub.family import Family, Names, in_layer

_LAYER: Names = {
    "self_attention_norm": "attn_norm",
    "self_attention.query_key_value": "attn.Wqkv",
    "self_attention.output": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    "feed_forward.gate": "mlp.Wi",
    "feed_forward.expand": "mlp.Wi",
    "feed_forward.contract": "mlp.Wo",
}
_TRANSFORM: Names = {"head.dense": "head.dense", "head.norm": "head.norm"}
_CLASSIFIER: Names = {**_TRANSFORM, "head.output": "classifier"}
_BASES = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}


class _ModernBert(Family):
    def read_settings(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        modern.require_equal(stored, "mlp_bias", "attention_bias", False)
        pooling = stored.get("classifier_pooling", "cls")
        require_choice("classifier_pooling", pooling, ("cls", "mean"))
        layers = modern.whole_number(stored, "num_hidden_layers", 22)
        period = modern.whole_number(stored, "global_attn_every_n_layers", 3)
        reach = modern.whole_number(stored, "local_attention", 128) // 2
        if "sliding_window" in stored:
            reach = modern.whole_number(stored, "sliding_window", reach)
        usual = [layer % period > 0 for layer in range(layers)]
        settings = super().read_settings(stored) | {
            "encoder_windows": modern.read_windows(stored, layers, usual, reach + 1),
            "classifier_pooling": "mean" if pooling == "mean" else "token",
        }
        return settings | _read_rotary(stored, settings["max_position_embeddings"])

    def check_head(self, stored: Mapping[str, Any], config: Config) -> None:
        if config.head != "none":
            modern.require_equal(stored, "classifier_activation", "hidden_activation", "gelu")

    def write_config(self, config: Config) -> dict[str, Any]:
        kinds, window = modern.write_windows(config, "encoder")
        bases = {FULL: config.rotary_base, SLIDING: config.rotary_window_base or config.rotary_base}
        rope = modern.write_rotary(config)
        return super().write_config(config) | {
            "mlp_bias": config.layer_bias,
            "classifier_activation": config.activation_function,
            "classifier_pooling": "mean" if config.classifier_pooling == "mean" else "cls",
            "layer_types": kinds,
            "local_attention": 2 * (window - 1) if window else 128,
            "rope_parameters": {kind: rope | {"rope_theta": bases[kind]} for kind in bases},
            # What `transformers` 4 reads.
            "global_attn_every_n_layers": len(config.encoder_windows) or 1,
            **{key: bases[kind] for kind, (key, _) in _BASES.items()},
        }


def _read_rotary(stored: Mapping[str, Any], positions: Any) -> dict[str, Any]:
    """The two kinds of layer have a base each, and must share any scaling."""
    by_kind, scaling = stored.get("rope_parameters") or {}, stored.get("rope_scaling") or {}
    is_table = isinstance(by_kind, dict) and by_kind.keys() <= _BASES.keys()
    is_table = is_table and all(isinstance(x or {}, dict) for x in by_kind.values())
    require(is_table, "rope_parameters", by_kind, f"an object each for {FULL} and {SLIDING}")
    require(isinstance(scaling, dict), "rope_scaling", scaling, "an object")
    full, sliding = (
        modern.read_rotary(
            {"rope_theta": stored.get(*base)} | (by_kind.get(kind) or {}) | scaling, positions
        )
        for kind, base in _BASES.items()
    )
    window_base = sliding.pop("rotary_base", 0.0)
    is_shared = sliding == {name: x for name, x in full.items() if name != "rotary_base"}
    require(is_shared, "rope_parameters", by_kind, "the same for all layers, but for rope_theta")
    return full | {"rotary_window_base": window_base}


MODERNBERT = _ModernBert(
    model_type="modernbert",
    architectures=encoder_classes("ModernBert"),
    traits={
        "decoder_layers": 0,
        "position_embedding_type": "rotary",
        "gated_feed_forward": True,
        "norm_placement": "pre",
        "first_attention_norm": False,
        "head_transform": True,
    },
    settings={
        "vocab_size": ("vocab_size", 50368),
        "d_model": ("hidden_size", 768),
        "encoder_layers": ("num_hidden_layers", 22),
        "encoder_attention_heads": ("num_attention_heads", 12),
        "encoder_ffn_dim": ("intermediate_size", 1152),
        "max_position_embeddings": ("max_position_embeddings", 8192),
        "activation_function": ("hidden_activation", "gelu"),
        "norm_epsilon": ("norm_eps", 1e-5),
        "norm_bias": ("norm_bias", False),
        "layer_bias": ("attention_bias", False),
        "output_bias": ("decoder_bias", True),
        "head_transform_bias": ("classifier_bias", False),
        "dropout": ("embedding_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "activation_dropout": ("mlp_dropout", 0.0),
        "init_std": ("initializer_range", 0.02),
    },
    assumed=modern.ASSUMED | {"is_causal": False, "partial_rotary_factor": 1},
    prefix="model.",
    body={
        "embedding": "embeddings.tok_embeddings",
        "encoder.embedding_norm": "embeddings.norm",
        "encoder.final_norm": "final_norm",
        **in_layer("encoder", "layers", _LAYER),
    },
    heads={
        "masked-language": {**_TRANSFORM, "embedding.bias": "decoder"},
        "classifier": _CLASSIFIER,
        "tokens": _CLASSIFIER,
        "span": _CLASSIFIER,
    },
    halves=("gate", "expand"),
    output="decoder.weight",
    ignored=r"(head|decoder)\..*",
)
