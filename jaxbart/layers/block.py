"""The feed-forward network, and one Transformer layer for the encoder and the decoder alike."""

from dataclasses import replace
from typing import Any, Unpack

from jaxtyping import Array, Float

from jaxbart.errors import require_choice
from jaxbart.functional.activations import ACTIVATIONS
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.masks import Mask, MaskLike
from jaxbart.functional.params import Params
from jaxbart.functional.spec import BlockSpec
from jaxbart.layers.attention import CrossAttention, SelfAttention
from jaxbart.layers.base import Child, Layer, pytree
from jaxbart.layers.basic import basic_layers, project
from jaxbart.layers.cache import takes_key_values
from jaxbart.layers.context import Context, Keywords


@pytree
class FeedForward(Layer):
    expand: Child
    contract: Child
    gate: Child | None = None

    def __init__(self, params: Params, spec: BlockSpec) -> None:
        super().__init__(**basic_layers(params, spec))
        self.activation, self.dropout_rate = spec.activation, spec.activation_dropout

    def __call__(
        self,
        x: Float[Array, "*rows model"],
        *,
        dropout_key: Array | None = None,
        **keywords: Unpack[Keywords],
    ) -> Float[Array, "*rows model"]:
        """FFN(x) = activation(x W₁ + b₁) W₂ + b₂ (Vaswani et al. 2017, section 3.3).

        With a gate, the hidden layer is activation(x W_gate) ⊙ x W₁ (Shazeer 2020).

        Args:
            x: the hidden states.
            dropout_key: a random key. Without one, there is no dropout.
            **keywords: what a replaced layer is given, such as `token_mask`.
        """
        require_choice("activation", self.activation, ACTIVATIONS)
        context = Context.of(self, x, dropout_key=dropout_key, **keywords)
        if self.gate is None:
            hidden = project(self.expand, x, context, self.activation)
        else:
            gate = project(self.gate, x, context, self.activation)
            hidden = gate * project(self.expand, x, context)
        hidden = dropout(hidden, self.dropout_rate, context.dropout_key)
        return project(self.contract, hidden, context)


_SUBLAYERS = {
    "self_attention": SelfAttention,
    "cross_attention": CrossAttention,
    "feed_forward": FeedForward,
}


@pytree
class Block(Layer):
    """Each sublayer has a `NAME_norm`, and with norms before and after it a `NAME_output_norm`."""

    self_attention: Child
    cross_attention: Any = None
    feed_forward: Child

    def __init__(self, params: Params, spec: BlockSpec) -> None:
        sublayers = {x: kind(params[x], spec) for x, kind in _SUBLAYERS.items() if x in params}
        super().__init__(**sublayers, **basic_layers(params, spec))
        self._spec = spec

    @property
    def spec(self) -> BlockSpec:
        """What the block was built from. To change it, change or replace the children."""
        return self._spec

    @takes_key_values
    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch source model"] | KeyValues | None = None,
        *,
        mask: MaskLike = None,
        causal: bool = False,
        memory_mask: MaskLike = None,
        dropout_key: Array | None = None,
        **keywords: Unpack[Keywords],
    ) -> Float[Array, "*batch query model"]:
        """Self-attention, cross-attention if there is a `source`, then the feed-forward network.

        Args:
            x: the hidden states.
            source: the encoder's output, or its keys and values.
            mask: for self-attention: `[..., query, key]`, true to attend.
            causal: let each token attend only to itself and to earlier tokens.
            memory_mask: for cross-attention, true to attend.
            dropout_key: a random key. Without one, there is no dropout.
            **keywords: what a replaced layer is given, such as `bias`, `positions` and `cache`.
                With a `cache` from `empty_cache` and an `offset`, as `functional.block` takes
                them, the call returns the output and the new cache.
        """
        masks = {"mask": mask, "memory_mask": memory_mask}
        context = Context.of(self, x, dropout_key=dropout_key, **masks, **keywords)
        context = context.with_positions(x).looking_back(causal)
        keys = iter(split_key(context.dropout_key, 6))

        def residual(name: str, x: Array, *source: Any, context: Context) -> Array:
            """Norm(x + Sublayer(x)), or x + Sublayer(Norm(x)), or x + Norm(Sublayer(Norm(x)))."""
            norm = getattr(self, f"{name}_norm", _unchanged)
            before, after = (
                (_unchanged, norm) if self._spec.norm_placement == "post" else (norm, _unchanged)
            )
            context = replace(context, dropout_key=next(keys))
            update = getattr(self, name)(before(x), *source, context=context)
            update = getattr(self, f"{name}_output_norm", _unchanged)(update)
            return context.cast(after(x + dropout(update, self._spec.dropout, next(keys))))

        to_itself = replace(context.with_window(self._spec.window), memory_mask=Mask())
        x = residual("self_attention", x, context=to_itself)
        if source is not None:
            to_source = context.without_attention(context.memory_mask)
            x = residual("cross_attention", x, source, context=to_source)
        return residual("feed_forward", x, context=context.without_attention())


def _unchanged(x: Array) -> Array:
    return x
