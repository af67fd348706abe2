"""Everything that a layer is told besides its input, in one value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.backends.plain import cast
from jaxbart.config import Config, Precision, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.masks import Mask, MaskLike, as_mask
from jaxbart.functional.positions import Bias, RelativeBias, RelativeBuckets
from jaxbart.layers.base import Layer
from jaxbart.layers.cache import Cache

# (encoder or decoder, how many layers came before, hidden states) -> the states to use instead.
Patch = Callable[[Side, int, Float[Array, "*batch length model"]], Array]


@dataclass
class Observer:
    """Collects the activations of one forward pass, and may patch its hidden states."""

    wants_attention: bool = False
    patch: Patch | None = None
    side: Side = "encoder"  # The stack that is running.
    hidden_states: dict[str, list[Array]] = field(default_factory=dict)
    attention: dict[str, list[Array]] = field(default_factory=dict)

    def see_states(self, x: Array) -> Array:
        states = self.hidden_states.setdefault(self.side, [])
        states.append(self.patch(self.side, len(states), x) if self.patch else x)
        return states[-1]

    def see_attention(self, weights: Array, *, is_cross: bool) -> None:
        kind = "cross" if is_cross else "causal" if self.side == "decoder" else "encoder"
        self.attention.setdefault(kind, []).append(weights)

    def require_everything(self, config: Config) -> None:
        """Refuse a recording that lacks a layer, since the others would be numbered wrongly."""
        states = {side: len(self.hidden_states.get(side, ())) for side in config.sides}
        layers = {"encoder": states.get("encoder", 1) - 1, "causal": states.get("decoder", 1) - 1}
        layers["cross"] = layers["causal"] * config.has_encoder
        lacks_weights = any(len(self.attention.get(x, ())) < count for x, count in layers.items())
        if not all(states.values()) or (self.wants_attention and lacks_weights):
            raise JaxbartError(
                "A replaced layer works in a way of its own, which cannot be recorded; have it "
                "take **context and pass that on to the layer of jaxbart.nn that it wraps."
            )


class Keywords(TypedDict, total=False):
    """Fields of `Context` that a layer's call also takes one by one, besides its masks."""

    bias: Bias | None
    positions: Int[Array, "*#batch query"] | None
    key_positions: Int[Array, "*#batch key"] | None
    token_mask: Bool[Array, "*batch query"] | None
    types: Int[Array, "*batch query"] | None
    cache: Cache | None
    context: "Context | None"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Context:
    """What a layer is told.

    Attributes:
        mask, bias: for attention over the layer's own tokens or, with a cache, over cached ones.
        memory_mask: for attention over the source.
        positions, key_positions: each token's position within its example.
        token_mask: true for real tokens; false for padding, finished beams and unused drafts.
        types: 1 in the second text of BERT's pair.
        dtype: of matrix multiplications and of what passes between layers. With None, each
            multiplication runs in its weight's type and gives float32.
        precision: of the model's weights, which says how far keys and values may be rounded.
        is_long: whether the model's sources are frames, which run to thousands of positions.
        skips_padding: whether the results outside `token_mask` are unused, and may be skipped.
        remat: compute each layer again for the gradient, and keep only its input.
        descriptions: for each mask and bias that a user's layer was given as an array, that array
            and its description. If that array is passed on to our layers, they use the description.
    """

    mask: Mask = field(default_factory=Mask)
    memory_mask: Mask = field(default_factory=Mask)
    bias: Bias | None = None
    positions: Int[Array, "*#batch query"] | None = None
    key_positions: Int[Array, "*#batch key"] | None = None
    token_mask: Bool[Array, "*batch query"] | None = None
    types: Int[Array, "*batch query"] | None = None
    cache: Cache | None = None
    dropout_key: Array | None = None

    dtype: str | None = field(default=None, metadata={"static": True})
    precision: Precision = field(default="float32", metadata={"static": True})
    is_long: bool = field(default=False, metadata={"static": True})
    skips_padding: bool = field(default=False, metadata={"static": True})
    remat: bool = field(default=False, metadata={"static": True})
    observer: Observer | None = None
    descriptions: Mapping[str, tuple[Array, Any]] = field(default_factory=dict)

    @staticmethod
    def of(layer: Layer, x: Array, context: "Context | None" = None, **keywords: Any) -> "Context":
        """The context for a call of `layer` on `x`. Keywords that are not None override fields."""
        context, changes = context or Context(), dict[str, Any]()
        for name, value in keywords.items():
            array, description = context.descriptions.get(name, (None, None))
            if value is array is not None:
                changes[name] = description
            elif value is not None:
                changes[name] = as_mask(value, x.shape[:-1]) if name in _MASKS else value
        if layer.dtype is not None:
            changes["dtype"] = jnp.dtype(layer.dtype).name
        return replace(context, **changes) if changes else context

    @property
    def active_rows(self) -> Bool[Array, "*batch query"] | None:
        """The tokens that a kernel has to compute; None means all of them."""
        return self.token_mask if self.skips_padding else None

    def cast(self, x: Array) -> Array:
        return cast(x, self.dtype)

    def with_positions(self, x: Array) -> Self:
        """With the positions of `x` and of its keys filled in, if the caller left them out."""
        positions, cache = self.positions, self.cache
        if positions is None or positions.shape[-1] != x.shape[-2]:
            positions = cache.positions if cache else jnp.arange(x.shape[-2])
        return replace(
            self, positions=positions, key_positions=cache.key_positions if cache else positions
        )

    def looking_back(self, causal: bool) -> Self:
        """With a cache a token sees its own past, unless a mask says otherwise; else as told."""
        if self.cache is None or self.cache.visible is None:
            return replace(self, mask=replace(self.mask, causal=True)) if causal else self
        allowed = self.mask.allowed
        if allowed is None or causal:
            allowed = self.cache.visible if allowed is None else self.cache.visible & allowed
        return replace(self, mask=replace(self.mask, allowed=allowed))

    def with_relative_bias(self, table: Array, buckets: RelativeBuckets) -> Self:
        own, keys = jnp.asarray(self.positions), jnp.asarray(self.key_positions)
        bias = RelativeBias(table, own, keys, buckets)
        return replace(self, bias=bias.plus(self.bias))

    def with_window(self, size: int) -> Self:
        own, keys = self.positions, self.key_positions
        narrowest = min(size, self.mask.window or size)
        mask = replace(self.mask, window=narrowest, query_positions=own, key_positions=keys)
        return replace(self, mask=mask) if size else self

    def without_attention(self, mask: MaskLike = None) -> Self:
        """The context for a feed-forward network or, with the source's `mask`, cross-attention."""
        unused: dict[str, Any] = dict.fromkeys(("bias", "key_positions", "types", "cache"))
        return replace(self, mask=as_mask(mask, ()), memory_mask=Mask(), **unused)


_MASKS = ("mask", "memory_mask")
