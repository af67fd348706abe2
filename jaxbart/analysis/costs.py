"""What a model costs, worked out from its config: parameters, arithmetic and memory."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxbart.config import Config, Precision, Side
from jaxbart.errors import require_integer
from jaxbart.functional.params import parameter_shapes
from jaxbart.hub.family import NATIVE

# Beside the products: operations for each attention score, hidden unit, and feature of a sublayer.
_PER_SCORE, _PER_HIDDEN, _PER_FEATURE = 8, 6, 9


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A multiplication and an addition are two FLOPs."""

    parameters: int
    forward_flops: int
    decode_step_flops: int  # With a full cache; 0 for a model that does not generate.
    weight_bytes: int
    cache_bytes: int


def estimate_costs(
    config: Config,
    precision: Precision,
    batch: int,
    source_length: int,
    target_length: int,
    beams: int,
) -> Costs:
    """A model with one side reads `source_length` tokens, or without an encoder `target_length`."""
    require_integer("batch_size", batch, 1)
    require_integer("num_beams", beams, 1)
    for name, length in (("length", source_length), ("target_length", target_length)):
        require_integer(name, length, 1, config.max_position_embeddings)
    shapes = parameter_shapes(config)
    source, target = source_length * config.has_encoder, target_length * config.has_decoder

    def stack(side: Side, queries: int, keys: int) -> int:
        layer, shape = shapes[side]["layers"][0], config.stack(side)
        per_token = 2 * (_weights(layer) - memory_weights(side)) + _PER_HIDDEN * shape.hidden
        per_token += _PER_FEATURE * config.d_model * len(layer) // 2
        per_key = shape.heads * (4 * shape.head_width + _PER_SCORE)
        return shape.layers * queries * (per_token + keys * per_key)

    def memory_weights(side: Side) -> int:
        return _weights(shapes[side]["layers"][0].get("cross_attention", {}).get("key_value"))

    per_output = 2 * (
        _weights(shapes.get("head")) + config.scores_tokens * _weights(shapes["embedding"])
    )
    forward = per_output * (1 if config.head == "classifier" else target or source)
    step = cache = 0
    if config.has_encoder:
        forward += stack("encoder", source, source)
    if config.has_decoder:
        forward += stack("decoder", target, target + source)
        forward += 2 * config.decoder_layers * memory_weights("decoder") * source
    if config.head == "language":
        shape, slots = config.stack("decoder"), beams * target + source
        step = stack("decoder", beams, slots) + beams * per_output
        cache = slots * shape.cached_per_token * (4 if precision == "float32" else 2)
    return Costs(
        parameters=sum(leaf.size for leaf in jax.tree.leaves(shapes)),
        forward_flops=batch * forward,
        decode_step_flops=batch * step,
        weight_bytes=sum(x.bytes_in(precision) for x in jax.tree.leaves(NATIVE.layout(config))),
        cache_bytes=batch * cache,
    )


def decode_step_weights(config: Config) -> int:
    """How many weights a decoding step reads. A source's keys and values are already made."""
    shapes = parameter_shapes(config)
    layers = shapes["decoder"]["layers"]
    memories = [layer.get("cross_attention", {}).get("key_value") for layer in layers]
    return _weights([layers, shapes["embedding"]]) - _weights(memories)


def _weights(shapes: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes) if leaf.ndim == 2)
