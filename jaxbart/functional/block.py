"""One Transformer layer, for the encoder and the decoder alike."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Activation, NormPlacement, NormType
from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.cache import KeyValues, append_to_cache
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.feed_forward import FeedForwardParams, feed_forward
from jaxbart.functional.multi_head import (
    CrossAttentionParams,
    SelfAttentionParams,
    attend,
    cross_attention,
    project_self,
)
from jaxbart.functional.norm import NormParams, layer_norm, rms_norm


class BlockParams(TypedDict):
    self_attention: SelfAttentionParams
    self_attention_norm: NormParams
    cross_attention: NotRequired[CrossAttentionParams]
    cross_attention_norm: NotRequired[NormParams]
    feed_forward: FeedForwardParams
    feed_forward_norm: NormParams


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """What a block needs to know besides its parameters. Static under `jax.jit`."""

    heads: int
    activation: Activation = "gelu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    norm_placement: NormPlacement = "post"
    norm_type: NormType = "layer"
    norm_epsilon: float = 1e-5
    scale_attention: bool = True

    def normalize(self, params: NormParams, x: Array) -> Array:
        norm = rms_norm if self.norm_type == "rms" else layer_norm
        return norm(params, x, epsilon=self.norm_epsilon)


def block(
    params: BlockParams,
    x: Float[Array, "*batch query model"],
    spec: BlockSpec,
    *,
    mask: Bool[Array, "*#batch #query key"] | None = None,
    bias: Float[Array, "*#batch heads query key"] | None = None,
    memory: KeyValues | None = None,
    memory_mask: Bool[Array, "*#batch #query source"] | None = None,
    cache: KeyValues | None = None,
    offset: Int[Array, "#batch"] | None = None,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> tuple[Float[Array, "*batch query model"], KeyValues]:
    """Self-attention, cross-attention if there is a `memory`, then the feed-forward network.

    Each is wrapped as Norm(x + Dropout(Sublayer(x))), or with pre-norm as
    x + Dropout(Sublayer(Norm(x))). With a `cache`, the keys and values of `x` are written to it
    at `offset`, and `mask` ranges over its slots. Returns the output, and the keys and values that
    self-attention read: the updated cache, if one was given.
    """
    keys = iter(split_key(dropout_key, 6))

    def enter(norm: NormParams, x: Array) -> Array:
        return spec.normalize(norm, x) if spec.norm_placement == "pre" else x

    def leave(norm: NormParams, x: Array, update: Array) -> Array:
        x = x + dropout(update, spec.dropout, next(keys))
        return spec.normalize(norm, x) if spec.norm_placement == "post" else x

    norm = params["self_attention_norm"]
    query, seen = project_self(params["self_attention"], enter(norm, x), spec.heads, backend)
    if cache is not None:
        if offset is None or mask is None:
            raise JaxbartError("A cache needs an offset to write at, and a mask over its slots.")
        seen = append_to_cache(cache, seen, offset)
    update = attend(
        params["self_attention"]["output"],
        query,
        seen,
        mask,
        bias=bias,
        scaled=spec.scale_attention,
        dropout_rate=spec.attention_dropout,
        dropout_key=next(keys),
        backend=backend,
    )
    x = leave(norm, x, update)

    if memory is not None:
        norm = params["cross_attention_norm"]
        update = cross_attention(
            params["cross_attention"],
            enter(norm, x),
            memory,
            mask=memory_mask,
            scaled=spec.scale_attention,
            dropout_rate=spec.attention_dropout,
            dropout_key=next(keys),
            backend=backend,
        )
        x = leave(norm, x, update)

    norm = params["feed_forward_norm"]
    update = feed_forward(
        params["feed_forward"],
        enter(norm, x),
        activation=spec.activation,
        dropout_rate=spec.activation_dropout,
        dropout_key=next(keys),
        backend=backend,
    )
    return leave(norm, x, update), seen
