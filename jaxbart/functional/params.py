"""A model's parameters, described once: each one's shape, initial value and logical axes."""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

import jax
from jaxtyping import Array, Float

from jaxbart.config import Config, NormType, Side
from jaxbart.functional.block import BlockParams
from jaxbart.functional.linear import LinearParams
from jaxbart.functional.norm import NormParams

# `heads` is all the heads' features side by side, and `hidden` the feed-forward network's.
Axis = Literal["model", "heads", "hidden", "vocab"] | None


class StackParams(TypedDict):
    positions: NotRequired[Float[Array, "position model"]]
    relative_bias: NotRequired[Float[Array, "bucket heads"]]
    types: NotRequired[Float[Array, "type model"]]
    embedding_norm: NotRequired[NormParams]
    layers: list[BlockParams]
    final_norm: NotRequired[NormParams]


class HeadParams(TypedDict, total=False):
    dense: LinearParams
    norm: NormParams
    output: LinearParams


class Params(TypedDict):
    embedding: LinearParams  # For both sides' tokens. It scores them too, if there is no `output`.
    encoder: NotRequired[StackParams]
    decoder: NotRequired[StackParams]
    head: NotRequired[HeadParams]
    output: NotRequired[LinearParams]


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    initial: Literal["normal", "zeros", "ones"] = "normal"


Spec = dict[str, Any]  # A tree of parameters, with a `Parameter` at each leaf.


def parameter_spec(config: Config) -> Spec:
    width, vocab, tied = config.d_model, config.vocab_size, config.tie_word_embeddings
    biased = config.scores_tokens and config.output_bias
    spec: Spec = {"embedding": linear_spec(width, vocab, biased and tied, ("vocab", "model"))}
    spec |= {side: stack_spec(config, side) for side in config.sides}
    if config.scores_tokens and not tied:
        spec["output"] = linear_spec(width, vocab, biased, ("vocab", "model"))
    if head := head_spec(config):
        spec["head"] = head
    return spec


def parameter_shapes(config: Config) -> dict[str, Any]:
    """`Params`, with a `ShapeDtypeStruct` at each leaf."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float32"), parameter_spec(config))


def head_spec(config: Config) -> Spec:
    width, labels = config.d_model, len(config.labels)
    match config.head:
        case "masked-language":
            return {"dense": linear_spec(width, width), "norm": norm_spec(width, config.norm_type)}
        case "classifier" if config.classifier_activation == "none":
            return {"output": linear_spec(width, labels, use_bias=False)}
        case "classifier":
            return {"dense": linear_spec(width, width), "output": linear_spec(width, labels)}
        case "tokens":
            return {"output": linear_spec(width, labels)}
        case "span":
            return {"output": linear_spec(width, 2)}
    return {}


def stack_spec(config: Config, side: Side) -> Spec:
    width, shape, kind = config.d_model, config.stack(side), config.position_embedding_type
    stack: Spec = {}
    if kind in ("learned", "learned_relative"):
        stack["positions"] = Parameter((config.max_position_embeddings, width), (None, "model"))
    if kind in ("relative", "learned_relative"):
        stack["relative_bias"] = Parameter((config.relative_buckets, shape.heads), (None, None))
    if config.type_vocab_size:
        stack["types"] = Parameter((config.type_vocab_size, width), (None, "model"))
    if config.embedding_norm:
        stack["embedding_norm"] = norm_spec(width, config.norm_type)
    if config.norm_placement == "pre":
        stack["final_norm"] = norm_spec(width, config.norm_type)
    layer = layer_spec(
        width,
        shape.hidden,
        shape.heads * shape.head_width,
        reads_source=side == "decoder" and config.has_encoder,
        gated=config.gated_feed_forward,
        use_bias=config.layer_bias,
        norm_type=config.norm_type,
    )
    return stack | {"layers": [layer] * shape.layers}


def layer_spec(
    width: int,
    hidden: int,
    inner: int,
    *,
    reads_source: bool,
    gated: bool,
    use_bias: bool,
    norm_type: NormType,
) -> Spec:
    """`inner` is the width of all the heads together."""
    sublayers = {
        "self_attention": self_attention_spec(width, inner, use_bias),
        "feed_forward": feed_forward_spec(width, hidden, gated, use_bias),
    }
    if reads_source:
        sublayers["cross_attention"] = cross_attention_spec(width, inner, use_bias)
    return sublayers | {f"{name}_norm": norm_spec(width, norm_type) for name in sublayers}


def self_attention_spec(width: int, inner: int, use_bias: bool) -> Spec:
    return {
        "query_key_value": linear_spec(width, 3 * inner, use_bias, ("heads", "model")),
        "output": linear_spec(inner, width, use_bias, ("model", "heads")),
    }


def cross_attention_spec(width: int, inner: int, use_bias: bool) -> Spec:
    return {
        "query": linear_spec(width, inner, use_bias, ("heads", "model")),
        "key_value": linear_spec(width, 2 * inner, use_bias, ("heads", "model")),
        "output": linear_spec(inner, width, use_bias, ("model", "heads")),
    }


def feed_forward_spec(width: int, hidden: int, gated: bool, use_bias: bool) -> Spec:
    expand = linear_spec(width, hidden, use_bias, ("hidden", "model"))
    contract = linear_spec(hidden, width, use_bias, ("model", "hidden"))
    return ({"gate": expand} if gated else {}) | {"expand": expand, "contract": contract}


def linear_spec(
    inputs: int, outputs: int, use_bias: bool = True, axes: tuple[Axis, Axis] = (None, "model")
) -> Spec:
    bias = {"bias": Parameter((outputs,), axes[:1], "zeros")} if use_bias else {}
    return {"weight": Parameter((outputs, inputs), axes)} | bias


def norm_spec(width: int, norm_type: NormType) -> Spec:
    bias = {"bias": Parameter((width,), (None,), "zeros")} if norm_type == "layer" else {}
    return {"scale": Parameter((width,), (None,), "ones")} | bias
