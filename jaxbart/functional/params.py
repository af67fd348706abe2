"""A model's parameters, described once: each one's shape, initial value and logical axes."""

from dataclasses import dataclass
from typing import Any, Literal

import jax

from jaxbart.config import CONVOLUTION_WIDTH, Config, Side
from jaxbart.functional.spec import BlockSpec, block_spec

# `heads` is all the heads' features side by side, and `hidden` the feed-forward network's.
Axis = Literal["model", "heads", "hidden", "vocab"] | None
# A linear layer's "weight" and "bias", a "table" of positions, a norm's "scale" and "shift".
Role = Literal["weight", "bias", "table", "scale", "shift"]


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    role: Role


Params = dict[str, Any]  # Nested dictionaries and lists of arrays, named as the layers are.
Spec = dict[str, Any]  # The same tree, with a `Parameter` at each leaf.


def parameter_spec(config: Config) -> Spec:
    """The `embedding` scores tokens too, unless there is an `output`."""
    width, vocab, tied = config.d_model, config.vocab_size, config.tie_word_embeddings
    biased = config.scores_tokens and config.output_bias
    spec: Spec = {"embedding": linear_spec(width, vocab, biased and tied, ("vocab", "model"))}
    source_width = config.stack("encoder").width
    if config.source_features:
        spec["front_end"] = front_end_spec(config)
    elif source_width != width or (len(config.sides) == 2 and not config.share_embeddings):
        spec["source_embedding"] = linear_spec(source_width, vocab, False, ("vocab", "model"))
    spec |= {side: stack_spec(config, side) for side in config.sides}
    if config.scores_tokens and not tied:
        spec["output"] = linear_spec(width, vocab, biased, ("vocab", "model"))
    if head := head_spec(config):
        spec["head"] = head
    return spec


def parameter_shapes(config: Config) -> Params:
    """The tree of parameters, with a `ShapeDtypeStruct` at each leaf."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float32"), parameter_spec(config))


def front_end_spec(config: Config) -> Spec:
    """A convolution's weight reads its frames side by side."""
    width, count = config.stack("encoder").width, len(config.source_strides)
    inputs = enumerate([config.source_features, *[width] * count][:count], 1)
    convolutions = {f"conv{i}": linear_spec(CONVOLUTION_WIDTH * x, width) for i, x in inputs}
    return convolutions or {"projection": linear_spec(config.source_features, width)}


def head_spec(config: Config) -> Spec:
    width, head = config.d_model, Spec()
    if config.head == "masked-language" or (config.head_transform and config.head != "none"):
        head["dense"] = linear_spec(width, width, config.head_transform_bias)
        head["norm"] = norm_spec(width, block_spec(config, config.sides[-1]))
    elif config.head == "classifier" and config.classifier_activation != "none":
        head["dense"] = linear_spec(width, width)
    if config.head in ("classifier", "tokens", "span"):
        has_bias = config.head != "classifier" or "dense" in head
        head["output"] = linear_spec(width, len(config.labels) or 2, has_bias)
    return head


def stack_spec(config: Config, side: Side) -> Spec:
    shape, spec, stack = config.stack(side), block_spec(config, side), Spec()
    width, kind = shape.width, shape.positions
    if kind in ("learned", "learned_relative"):
        stack["positions"] = _table(shape.max_positions, width, "model")
    if kind in ("relative", "learned_relative") and not config.relative_bias_per_layer:
        stack["relative_bias"] = _table(config.relative_buckets, shape.heads)
    if config.type_vocab_size:
        stack["types"] = _table(config.type_vocab_size, width, "model")
    if config.embedding_norm:
        stack["embedding_norm"] = norm_spec(width, spec)
    if config.norm_placement != "post":
        stack["final_norm"] = norm_spec(width, spec)
    layer = layer_spec(
        width,
        shape.hidden,
        spec,
        head_width=shape.head_width,
        reads_source=side == "decoder" and config.has_encoder,
        gated=config.gated_feed_forward,
        use_bias=config.layer_bias,
        source_width=config.stack("encoder").width,
    )
    first = dict(layer)
    if not config.first_attention_norm:
        del first["self_attention_norm"]
    return stack | {"layers": [first] + [layer] * (shape.layers - 1)}


def layer_spec(
    width: int,
    hidden: int,
    spec: BlockSpec,
    *,
    head_width: int,
    reads_source: bool,
    gated: bool,
    use_bias: bool,
    source_width: int = 0,
) -> Spec:
    sublayers = {
        "self_attention": self_attention_spec(width, spec, head_width, use_bias),
        "feed_forward": feed_forward_spec(width, hidden, gated, use_bias),
    }
    if reads_source:
        sublayers["cross_attention"] = cross_attention_spec(
            width, spec, head_width, use_bias, source_width
        )
    norms = ("norm", "output_norm") if spec.norm_placement == "both" else ("norm",)
    return sublayers | {f"{x}_{norm}": norm_spec(width, spec) for x in sublayers for norm in norms}


def self_attention_spec(width: int, spec: BlockSpec, head_width: int, use_bias: bool) -> Spec:
    """Queries, keys and values are stacked in one weight, for one multiplication."""
    queries, keys, shared = _attention_spec(width, spec, head_width, use_bias)
    if spec.relative:
        shared["relative_bias"] = _table(spec.relative.size, spec.heads)
    projection = linear_spec(width, queries + 2 * keys, use_bias, ("heads", "model"))
    return {"query_key_value": projection} | shared


def cross_attention_spec(
    width: int, spec: BlockSpec, head_width: int, use_bias: bool, source_width: int = 0
) -> Spec:
    queries, keys, shared = _attention_spec(width, spec, head_width, use_bias)
    return {
        "query": linear_spec(width, queries, use_bias, ("heads", "model")),
        "key_value": linear_spec(source_width or width, 2 * keys, use_bias, ("heads", "model")),
    } | shared


def _attention_spec(
    width: int, spec: BlockSpec, head_width: int, use_bias: bool
) -> tuple[int, int, Spec]:
    """The width of all query heads, that of all key heads, and what both kinds of attention have.

    A `head_width` of 0 means `width / heads`.
    """
    queries = spec.heads * head_width or width
    shared = {"output": linear_spec(queries, width, use_bias, ("model", "heads"))}
    if spec.query_key_norm:
        shared |= dict.fromkeys(("query_norm", "key_norm"), norm_spec(queries // spec.heads, spec))
    return queries, queries * (spec.key_value_heads or spec.heads) // spec.heads, shared


def feed_forward_spec(width: int, hidden: int, gated: bool, use_bias: bool) -> Spec:
    expand = linear_spec(width, hidden, use_bias, ("hidden", "model"))
    contract = linear_spec(hidden, width, use_bias, ("model", "hidden"))
    return ({"gate": expand} if gated else {}) | {"expand": expand, "contract": contract}


def linear_spec(
    inputs: int, outputs: int, use_bias: bool = True, axes: tuple[Axis, Axis] = (None, "model")
) -> Spec:
    bias = {"bias": Parameter((outputs,), axes[:1], "bias")} if use_bias else {}
    return {"weight": Parameter((outputs, inputs), axes, "weight")} | bias


def norm_spec(width: int, spec: BlockSpec) -> Spec:
    has_bias = spec.norm_type == "layer" and spec.norm_bias
    bias = {"bias": Parameter((width,), (None,), "shift")} if has_bias else {}
    return {"scale": Parameter((width,), (None,), "scale")} | bias


def _table(rows: int, width: int, axis: Axis = None) -> Parameter:
    return Parameter((rows, width), (None, axis), "table")
