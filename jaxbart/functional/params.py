"""The tree of a whole model's parameters, and the shapes that a config gives it."""

from typing import Any, NotRequired, TypedDict

from jax import ShapeDtypeStruct
from jaxtyping import Array, Float

from jaxbart.config import Config, Side
from jaxbart.functional.block import BlockParams
from jaxbart.functional.linear import LinearParams
from jaxbart.functional.norm import NormParams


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


def parameter_shapes(config: Config) -> dict[str, Any]:
    """`Params`, with a `ShapeDtypeStruct` at each leaf."""
    width, vocab, tied = config.d_model, config.vocab_size, config.tie_word_embeddings
    biased = config.scores_tokens and config.output_bias
    shapes: dict[str, Any] = {"embedding": _linear(width, vocab, biased and tied)}
    shapes |= {side: _stack(config, side) for side in config.sides}
    if config.scores_tokens and not tied:
        shapes["output"] = _linear(width, vocab, biased)
    if config.head == "masked-language":
        shapes["head"] = {"dense": _linear(width, width), "norm": _norm(config)}
    elif config.head == "classifier":
        shapes["head"] = {
            "dense": _linear(width, width),
            "output": _linear(width, len(config.labels)),
        }
    elif config.head == "span":
        shapes["head"] = {"output": _linear(width, 2)}
    return shapes


def _stack(config: Config, side: Side) -> dict[str, Any]:
    width, shape = config.d_model, config.stack(side)
    stack: dict[str, Any] = {"layers": [_block(config, side) for _ in range(shape.layers)]}
    if config.position_embedding_type == "learned":
        stack["positions"] = _floats(config.max_position_embeddings, width)
    if config.position_embedding_type == "relative":
        stack["relative_bias"] = _floats(config.relative_buckets, shape.heads)
    if config.type_vocab_size:
        stack["types"] = _floats(config.type_vocab_size, width)
    if config.embedding_norm:
        stack["embedding_norm"] = _norm(config)
    if config.norm_placement == "pre":
        stack["final_norm"] = _norm(config)
    return stack


def _block(config: Config, side: Side) -> dict[str, Any]:
    width, shape = config.d_model, config.stack(side)
    inner, biased = shape.heads * shape.head_width, config.layer_bias
    expand, output = _linear(width, shape.hidden, biased), _linear(inner, width, biased)
    sublayers = {
        "self_attention": {"query_key_value": _linear(width, 3 * inner, biased), "output": output},
        "feed_forward": {"expand": expand, "contract": _linear(shape.hidden, width, biased)},
    }
    if config.gated_feed_forward:
        sublayers["feed_forward"]["gate"] = expand
    if side == "decoder" and config.has_encoder:
        query, key_value = _linear(width, inner, biased), _linear(width, 2 * inner, biased)
        sublayers["cross_attention"] = {"query": query, "key_value": key_value, "output": output}
    return sublayers | {f"{name}_norm": _norm(config) for name in sublayers}


def _linear(inputs: int, outputs: int, biased: bool = True) -> dict[str, ShapeDtypeStruct]:
    return {"weight": _floats(outputs, inputs)} | ({"bias": _floats(outputs)} if biased else {})


def _norm(config: Config) -> dict[str, ShapeDtypeStruct]:
    names = ("scale",) if config.norm_type == "rms" else ("scale", "bias")
    return dict.fromkeys(names, _floats(config.d_model))


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, "float32")
