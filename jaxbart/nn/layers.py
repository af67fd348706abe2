"""The layers as Flax modules. Constructors draw new weights; `jaxbart.layers` has the calls."""

from functools import partial
from typing import Any, Unpack

from flax import nnx

from jaxbart.config import Activation
from jaxbart.functional import params
from jaxbart.functional.rotary import Rotary
from jaxbart.functional.spec import BlockSpec, attention_spec
from jaxbart.layers import attention, basic, block, front_end, stack, transformer
from jaxbart.nn.base import LinearSettings, Module, NormSettings


class Linear(Module, basic.Linear):
    """x Wᵀ + b, with the weight stored `[out, in]`.

    Args:
        inputs: the width of the input.
        outputs: the width of the output.
        use_bias: add a bias.
        std: the standard deviation of the normal weights, unless there is a `kernel_init`.
        rngs: Flax's random streams.
        **settings: `dtype` is the type to compute in and return; with None, the layer multiplies in
            the weight's type and returns float32. `param_dtype` is the type of the parameters.
            `kernel_init` and `bias_init` are initialisers, as Flax's layers take them.

    Examples:
        >>> layer = Linear(8, 4, rngs=nnx.Rngs(0))
        >>> layer.weight.shape, layer(jnp.ones((1, 3, 8))).shape
        ((4, 8), (1, 3, 4))
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        spec = params.linear_spec(inputs, outputs, use_bias)
        self._initialize(basic.Linear, spec, rngs, std, **settings)


class Embedding(Module, basic.Embedding):
    """A vector for each token id. `attend` goes the other way, and gives a logit for each token.

    Args:
        vocab_size: the number of token ids.
        width: the width of each vector.
        use_bias: add a bias to the logits of `attend`.
        std: the standard deviation of the normal weights.
        rngs: Flax's random streams.
        **settings: as for `Linear`.

    Examples:
        >>> embedding = Embedding(16, 8, rngs=nnx.Rngs(0))
        >>> vectors = embedding(jnp.array([[5, 6, 7]]))
        >>> vectors.shape, embedding.attend(vectors).shape
        ((1, 3, 8), (1, 3, 16))
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        *,
        use_bias: bool = False,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        spec = params.linear_spec(width, vocab_size, use_bias)
        self._initialize(basic.Embedding, spec, rngs, std, **settings)


class LayerNorm(Module, basic.LayerNorm):
    """Layer normalisation (Ba et al. 2016), as in `functional.layer_norm`.

    Args:
        width: the size of the last axis, which is normalised.
        epsilon: added to the variance.
        use_bias: add a bias after the scale.
        rngs: needed only for a `scale_init` that is random.
        **settings: `dtype` and `param_dtype` as for `Linear`, and the initialiser `scale_init`.

    Examples:
        >>> print(LayerNorm(2)(jnp.array([1.0, 3.0])).round(3))
        [-1.  1.]
    """

    def __init__(
        self,
        width: int,
        *,
        epsilon: float = 1e-5,
        use_bias: bool = True,
        rngs: nnx.Rngs | None = None,
        **settings: Unpack[NormSettings],
    ) -> None:
        spec = params.norm_spec(width, BlockSpec(heads=1, norm_bias=use_bias))
        self._initialize(partial(basic.LayerNorm, epsilon=epsilon), spec, rngs, **settings)


class RmsNorm(Module, basic.RmsNorm):
    """Root-mean-square normalisation (Zhang and Sennrich 2019), as in `functional.rms_norm`.

    Args:
        width: the size of the last axis, which is normalised.
        epsilon: added to the mean square.
        rngs: needed only for a `scale_init` that is random.
        **settings: as for `LayerNorm`.

    Examples:
        >>> print(RmsNorm(2)(jnp.array([3.0, -3.0])).round(3))
        [ 1. -1.]
    """

    def __init__(
        self,
        width: int,
        *,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs | None = None,
        **settings: Unpack[NormSettings],
    ) -> None:
        spec = params.norm_spec(width, BlockSpec(heads=1, norm_type="rms"))
        self._initialize(partial(basic.RmsNorm, epsilon=epsilon), spec, rngs, **settings)


class SelfAttention(Module, attention.SelfAttention):
    """Multi-head attention of a sequence to itself (Vaswani et al. 2017, section 3.2.2).

    Args:
        width: the model's width.
        heads: the number of query heads.
        key_value_heads: fewer than `heads` for grouped-query attention; 0 means as many.
        head_width: the width of one head; 0 means `width / heads`.
        rotary: the frequencies of rotary positions, if the layer is to have them.
        window: a token attends only to tokens fewer than this many positions away; 0 is no limit.
        query_key_norm: put an RMS norm on each head's queries and keys.
        scaled: divide the scores by the square root of `head_width`. T5 does not.
        soft_cap: a soft cap on the scores; 0 means none.
        dropout_rate: for the attention weights.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.
        rngs: Flax's random streams.
        **settings: as for `Linear`.

    Examples:
        >>> attention = SelfAttention(8, heads=2, rngs=nnx.Rngs(0))
        >>> attention(jnp.ones((1, 3, 8)), causal=True).shape
        (1, 3, 8)
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_value_heads: int = 0,
        head_width: int = 0,
        rotary: Rotary | None = None,
        window: int = 0,
        query_key_norm: bool = False,
        scaled: bool = True,
        soft_cap: float = 0.0,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        others = {
            "rotary": rotary,
            "query_key_norm": query_key_norm,
            "attention_soft_cap": soft_cap,
        }
        spec = attention_spec(heads, key_value_heads, scaled, dropout_rate, **others)
        shapes = params.self_attention_spec(width, spec, head_width, use_bias)
        self._initialize(partial(attention.SelfAttention, spec=spec), shapes, rngs, std, **settings)
        if window:  # So that a layer without one is described as a block's own is.
            self.window = window


class CrossAttention(Module, attention.CrossAttention):
    """Multi-head attention of a sequence to its source (Vaswani et al. 2017, section 3.2.3).

    Args:
        width: the model's width.
        heads: the number of query heads.
        key_value_heads: fewer than `heads` for grouped-query attention; 0 means as many.
        head_width: the width of one head; 0 means `width / heads`.
        scaled: divide the scores by the square root of `head_width`. T5 does not.
        dropout_rate: for the attention weights.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.
        rngs: Flax's random streams.
        **settings: as for `Linear`.

    Examples:
        >>> attention, x = CrossAttention(8, heads=2, rngs=nnx.Rngs(0)), jnp.ones((1, 3, 8))
        >>> attention(x, source=x).shape
        (1, 3, 8)
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_value_heads: int = 0,
        head_width: int = 0,
        scaled: bool = True,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        spec = attention_spec(heads, key_value_heads, scaled, dropout_rate)
        shapes = params.cross_attention_spec(width, spec, head_width, use_bias)
        self._initialize(
            partial(attention.CrossAttention, spec=spec), shapes, rngs, std, **settings
        )


class FeedForward(Module, block.FeedForward):
    """The feed-forward network, with the children `expand`, `contract` and, if `gated`, `gate`.

    Args:
        width: the model's width.
        hidden: the width of the hidden layer.
        activation: "gelu", "gelu_new" (the tanh approximation), "relu", "silu" or "swish".
        gated: add a gate (Shazeer 2020). With "silu", this is SwiGLU.
        dropout_rate: for the hidden layer.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.
        rngs: Flax's random streams.
        **settings: as for `Linear`.

    Examples:
        >>> FeedForward(8, 16, rngs=nnx.Rngs(0))(jnp.ones((1, 3, 8))).shape
        (1, 3, 8)
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        spec = BlockSpec(heads=1, activation=activation, activation_dropout=dropout_rate)
        shapes = params.feed_forward_spec(width, hidden, gated, use_bias)
        self._initialize(partial(block.FeedForward, spec=spec), shapes, rngs, std, **settings)


class Block(Module, block.Block):
    """One Transformer layer, with the children `self_attention`, `feed_forward` and their norms.

    Args:
        width: the model's width.
        hidden: the width of the feed-forward network's hidden layer.
        spec: the block's settings.
        reads_source: add `cross_attention`, as in a decoder.
        head_width: the width of one head; 0 means `width / spec.heads`.
        gated: give the feed-forward network a gate.
        use_bias: give the linear layers biases.
        std: the standard deviation of the normal weights.
        rngs: Flax's random streams.
        **settings: as for `Linear`.

    Examples:
        >>> block = Block(8, 16, jaxbart.functional.BlockSpec(heads=2), rngs=nnx.Rngs(0))
        >>> block(jnp.ones((1, 3, 8))).shape
        (1, 3, 8)
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        spec: BlockSpec,
        *,
        reads_source: bool = False,
        head_width: int = 0,
        gated: bool = False,
        use_bias: bool = True,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        parts: dict[str, Any] = {"reads_source": reads_source, "gated": gated, "use_bias": use_bias}
        shapes = params.layer_spec(width, hidden, spec, head_width=head_width, **parts)
        self._initialize(partial(block.Block, spec=spec), shapes, rngs, std, **settings)


class Stack(Module, stack.Stack):
    """A model's `encoder` or `decoder`."""

    def as_layers(self) -> Any:
        layer = super().as_layers()
        layer.remat = nnx.remat  # Flax's form lets a layer sow, and advance its random streams.
        return layer


class FrontEnd(Module, front_end.FrontEnd):
    """Turns frames into an encoder's input. Only a model builds one."""


class TaskHead(Module, transformer.TaskHead):
    """A model's `head`."""
