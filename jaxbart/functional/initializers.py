"""Random parameters, for a whole model or for one of its blocks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbart.config import Config
from jaxbart.functional import params
from jaxbart.functional.params import Parameter, Params, Spec
from jaxbart.functional.spec import BlockSpec, attention_spec


def init(config: Config, key: Array) -> Params:
    """A model's random float32 parameters, as nested dictionaries and lists of arrays.

    Weights are normal, with the standard deviation `config.init_std`. Biases are zero.

    Args:
        config: the architecture.
        key: a random key.

    Examples:
        >>> config = jaxbart.Config.preset("transformer-tiny")
        >>> params = jax.eval_shape(lambda key: init(config, key), jax.random.key(0))
        >>> sorted(params), params["embedding"]["weight"].shape
        (['decoder', 'embedding', 'encoder'], (6000, 256))
    """
    return _draw(params.parameter_spec(config), key, config.init_std)


def init_block(
    key: Array,
    width: int,
    hidden: int,
    spec: BlockSpec,
    *,
    reads_source: bool = False,
    head_width: int = 0,
    gated: bool = False,
    use_bias: bool = True,
    std: float = 0.02,
) -> Params:
    """Random parameters for `block`.

    Args:
        key: a random key.
        width: the model's width.
        hidden: the width of the feed-forward network's hidden layer.
        spec: the block's settings.
        reads_source: add cross-attention, as in a decoder.
        head_width: the width of one head; 0 means `width / spec.heads`.
        gated: give the feed-forward network a gate.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.

    Examples:
        >>> sorted(init_block(jax.random.key(0), 8, 16, BlockSpec(heads=2)))
        ['feed_forward', 'feed_forward_norm', 'self_attention', 'self_attention_norm']
    """
    parts = {"reads_source": reads_source, "gated": gated, "use_bias": use_bias}
    layer = params.layer_spec(width, hidden, spec, head_width=head_width, **parts)
    return _draw(layer, key, std)


def init_self_attention(
    key: Array,
    width: int,
    *,
    heads: int = 1,
    key_value_heads: int = 0,
    head_width: int = 0,
    query_key_norm: bool = False,
    use_bias: bool = True,
    std: float = 0.02,
) -> Params:
    """Random parameters for `self_attention`.

    Args:
        key: a random key.
        width: the model's width.
        heads: the number of query heads. It matters only with the next arguments.
        key_value_heads: fewer than `heads` for grouped-query attention; 0 means as many.
        head_width: the width of one head; 0 means `width / heads`.
        query_key_norm: put an RMS norm on each head's queries and keys.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.

    Examples:
        >>> init_self_attention(jax.random.key(0), 8)["query_key_value"]["weight"].shape
        (24, 8)
    """
    spec = attention_spec(heads, key_value_heads, query_key_norm=query_key_norm)
    return _draw(params.self_attention_spec(width, spec, head_width, use_bias), key, std)


def init_cross_attention(
    key: Array,
    width: int,
    *,
    heads: int = 1,
    key_value_heads: int = 0,
    head_width: int = 0,
    use_bias: bool = True,
    std: float = 0.02,
) -> Params:
    """Random parameters for `project_memory` and `cross_attention`.

    Args:
        key: a random key.
        width: the model's width.
        heads: the number of query heads. It matters only with the next arguments.
        key_value_heads: fewer than `heads` for grouped-query attention; 0 means as many.
        head_width: the width of one head; 0 means `width / heads`.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.

    Examples:
        >>> sorted(init_cross_attention(jax.random.key(0), 8))
        ['key_value', 'output', 'query']
    """
    spec = attention_spec(heads, key_value_heads)
    return _draw(params.cross_attention_spec(width, spec, head_width, use_bias), key, std)


def init_feed_forward(
    key: Array,
    width: int,
    hidden: int,
    *,
    gated: bool = False,
    use_bias: bool = True,
    std: float = 0.02,
) -> Params:
    """Random parameters for `feed_forward`.

    Args:
        key: a random key.
        width: the model's width.
        hidden: the width of the hidden layer.
        gated: add a gate, as in SwiGLU and GeGLU.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.

    Examples:
        >>> sorted(init_feed_forward(jax.random.key(0), 8, 16, gated=True))
        ['contract', 'expand', 'gate']
    """
    return _draw(params.feed_forward_spec(width, hidden, gated, use_bias), key, std)


def initial_value(parameter: Parameter, key: Array | None, std: float) -> Array:
    """Only weights and tables are random, and need the key."""
    if parameter.role in ("weight", "table") and key is not None:
        return std * jax.random.normal(key, parameter.shape, jnp.float32)
    return jnp.full(parameter.shape, parameter.role == "scale", jnp.float32)


def _draw(spec: Spec, key: Array, std: float) -> Params:
    parameters, structure = jax.tree.flatten(spec)
    keys = jax.random.split(key, len(parameters))
    values = [initial_value(x, key, std) for x, key in zip(parameters, keys, strict=True)]
    return jax.tree.unflatten(structure, values)
