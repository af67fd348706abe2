"""What a model costs in parameters, arithmetic and memory."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors import SafetensorError, safe_open

from jaxbart.backends.dispatch import use_backend
from jaxbart.backends.plain import Backend
from jaxbart.config import Config, Precision, Side
from jaxbart.decoding.loop import Rows
from jaxbart.engine.storage_types import in_precision
from jaxbart.errors import JaxbartError, require_integer
from jaxbart.functional.params import parameter_shapes
from jaxbart.hub.family import NATIVE, Stored
from jaxbart.layers.decoder import DecoderCache, decode, new_cache
from jaxbart.layers.tokens import Tokens
from jaxbart.layers.transformer import Transformer

# FLOPs outside the matrix multiplications, per attention score, hidden unit and sublayer feature.
_PER_SCORE, _PER_HIDDEN, _PER_FEATURE = 8, 6, 9


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A multiplication and an addition are two FLOPs. A figure that is not known is None."""

    parameters: int
    forward_flops: int | None = None
    decode_step_flops: int | None = None  # With a full cache; 0 if the model does not generate.
    weight_bytes: int
    cache_bytes: int | None = None


def estimate_costs(
    config: Config,
    precision: Precision,
    batch: int,
    source_length: int,
    target_length: int,
    beams: int,
) -> Costs:
    """The costs of the stock layers, worked out from the config alone.

    An encoder reads `source_length` tokens, and a decoder `target_length`.
    """
    check_sizes(config, batch, source_length, target_length, beams)
    shapes = parameter_shapes(config)
    source, target = source_length * config.has_encoder, target_length * config.has_decoder

    def stack(side: Side, queries: int, keys: int) -> int:
        layer, shape = shapes[side]["layers"][0], config.stack(side)
        per_token = 2 * (_weights(layer) - memory_weights(side)) + _PER_HIDDEN * shape.hidden
        per_token += _PER_FEATURE * shape.width * len(layer) // 2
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
        forward += stack("encoder", source, source) + 2 * source * _weights(shapes.get("front_end"))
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


def module_costs(
    module: Transformer,
    precision: Precision,
    batch: int,
    source_length: int,
    target_length: int,
    beams: int,
) -> Costs:
    """The costs of a module with any layers. XLA counts its FLOPs, and nothing is run."""
    from flax import nnx  # Late, since Flax is slow to import.

    config, model = module.config, module.for_inference()
    check_sizes(config, batch, source_length, target_length, beams)
    narrow: Any = module if precision == "float32" else in_precision(module, precision)

    def tokens(side: Side, length: int) -> Tokens | None:
        return Tokens.blank(config, side, batch, length) if side in config.sides else None

    def forward(model: Transformer) -> jax.Array:
        source, target = tokens("encoder", source_length), tokens("decoder", target_length)
        return model.predict(source, target, None)

    def full_cache(model: Transformer) -> DecoderCache:
        context, source = model.new_context(), tokens("encoder", source_length)
        mask = source.present if source else jnp.ones((batch, 0), bool)
        encoded = model.encode_padded(source.ids, mask, context, source.frames) if source else None
        return new_cache(model, beams * target_length, encoded, mask, context, beams)

    def step(model: Transformer, cache: DecoderCache) -> Any:
        ids, mask = jnp.zeros((batch, beams), int), jnp.ones((batch, beams, cache.slots), bool)
        rows = Rows(ids, ids, mask, ids[:, 0], mask[..., 0])
        return decode(model, model.new_context(), cache, rows)

    def stored(model: Any) -> list[jax.Array]:
        return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngState)))

    step_flops: int | None = 0
    cache = []
    if config.head == "language":
        step_flops = _flops(step, model, jax.eval_shape(full_cache, model))
        cache = jax.tree.leaves(jax.eval_shape(full_cache, narrow.for_inference())[:3])
    return Costs(
        parameters=sum(x.size for x in stored(module)),
        forward_flops=_flops(forward, model),
        decode_step_flops=step_flops,
        weight_bytes=sum(x.nbytes for x in stored(narrow)),
        cache_bytes=sum(x.size * x.dtype.itemsize for x in cache),
    )


def saved_module_costs(file: Path, precision: Precision) -> Costs:
    """What the header of a saved module's weights tells. Only its code could tell the rest."""
    try:
        with safe_open(file, "numpy") as opened:
            layers = json.loads((opened.metadata() or {}).get("layers", "{}"))
            tensors = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            shapes = {name: tuple(x.get_shape()) for name, x in tensors.items()}
            types = {name: x.get_dtype() for name, x in tensors.items()}
    except (SafetensorError, OSError, ValueError) as error:
        raise JaxbartError(f"{file} is damaged ({error}); save it again.") from None

    def bytes_of(name: str, shape: tuple[int, ...]) -> int:
        layer, _, field = name.rpartition(".")
        # Only our own linear layers and embeddings are rounded. Older files name no classes.
        is_ours = layers.get(f"{layer}.class", "jaxbart ").startswith("jaxbart ")
        is_matrix = field == "weight" and len(shape) == 2 and not name.startswith("head.")
        if is_ours and is_matrix and precision != "float32":
            return Stored((name,), shape, is_weight=True).bytes_in(precision)
        bits = re.search(r"\d+", types[name])  # As in F32 and BF16. BOOL takes a byte.
        return math.prod(shape) * int(bits[0] if bits else 8) // 8

    return Costs(
        parameters=sum(map(math.prod, shapes.values())),
        weight_bytes=sum(bytes_of(*item) for item in shapes.items()),
    )


def check_sizes(config: Config, batch: int, source: int, target: int, beams: int) -> None:
    require_integer("batch_size", batch, 1)
    require_integer("num_beams", beams, 1)
    require_integer("length", source, 1, config.first_stack.max_positions)
    require_integer("target_length", target, 1, config.stack(config.sides[-1]).max_positions)


def _flops(function: Callable[..., Any], *arguments: Any) -> int | None:
    # XLA counts a loop's body once, so attention has to be one block.
    with use_backend(Backend(block=2**31)):
        counts: Any = jax.jit(function).lower(*arguments).cost_analysis()
    return round(counts["flops"]) if counts else None


def decode_step_weights(config: Config) -> int:
    """How many weights a decoding step reads. A source's keys and values are already made."""
    shapes = parameter_shapes(config)
    layers = shapes["decoder"]["layers"]
    memories = [layer.get("cross_attention", {}).get("key_value") for layer in layers]
    return _weights([layers, shapes["embedding"]]) - _weights(memories)


def _weights(shapes: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes) if leaf.ndim == 2)
