"""What a layer is given as its `cache`, and calling a layer with plain keys and values."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxbart.errors import JaxbartError
from jaxbart.functional.cache import KeyValues, Offset, write_slots
from jaxbart.functional.masks import as_mask


@jax.tree_util.register_dataclass
@dataclass(kw_only=True)
class Cache:
    """One layer's view of the decoding cache. The view lasts for one forward pass.

    Attributes:
        positions: of the new tokens.
        key_positions: of the tokens in the cache.
        offset: the first cache position to write. With None the cache grows by the new tokens. A
            first forward pass so shows what the layers store.
        visible: the cache positions of each new token's past, and its own.
        live: false for padding, finished beams and unused drafts.
        entries: what all layers keep of each token, by name. A write replaces one.
        states: the same for the states of recurrent layers.
        dtype: for the keys and values of our own attention.
    """

    positions: Int[Array, "batch rows"]
    key_positions: Int[Array, "#batch slots"]
    offset: Offset | None = None
    visible: Bool[Array, "batch rows slots"] | None = None
    live: Bool[Array, "batch rows"] | None = None
    entries: dict[str, Any] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    dtype: str | None = field(default=None, metadata={"static": True})
    prefix: str = field(default="", metadata={"static": True})

    def __post_init__(self) -> None:
        self._numbers, self._callers = itertools.count(), list[Any]()

    def extend[Tree](self, new: Tree) -> Tree:
        """Store arrays of shape `[batch, ..., rows, width]`, and return the whole cache."""
        # Layers may share a view, so it is the calling frame that tells them apart.
        caller = getattr(inspect.currentframe(), "f_back", None)
        if caller in self._callers:
            raise JaxbartError(
                "A layer called cache.extend twice, and the second call would not see what the "
                "first stored; store all its arrays as one tuple, or keep a state with recurrence."
            )
        self._callers.append(caller)
        return self.write(self.next_name(), new)

    def next_name(self) -> str:
        return str(next(self._numbers))

    def write[Tree](self, name: str, new: Tree) -> Tree:
        rows = self.positions.shape[-1]
        for shape in (x.shape for x in jax.tree.leaves(new) if x.shape[-2:-1] != (rows,)):
            raise JaxbartError(f"A cache takes arrays [batch, ..., {rows}, width], not {shape}.")
        if self.offset is not None:
            new = write_slots(self.stored(self.entries, name), new, self.offset)
        elif (earlier := self.entries.get(self.prefix + name)) is not None:
            new = jax.tree.map(lambda *x: jnp.concatenate(x, -2), earlier, new)
        self.entries[self.prefix + name] = new
        return new

    def stored(self, among: dict[str, Any], name: str) -> Any:
        if self.prefix + name not in among:
            raise JaxbartError(
                "A layer stores something that its cache has no place for; store the same arrays "
                "at every call, and make the cache for replaced layers with cached_decoder."
            )
        return among[self.prefix + name]

    def holds(self, name_start: str = "") -> bool:
        return any(x.startswith(self.prefix + name_start) for x in (*self.entries, *self.states))

    def for_child(self) -> "Cache":
        return replace(self, prefix=f"{self.prefix}{self.next_name()}.")


def takes_key_values[Method: Callable[..., Any]](method: Method) -> Method:
    """Let a layer's call take `cache=KeyValues` and `offset=`. It then also returns the cache."""

    @functools.wraps(method)
    def call(layer: Any, x: Array, *source: Any, offset: Any = None, **keywords: Any) -> Any:
        stored = keywords.get("cache")
        if offset is None and isinstance(stored, Cache | None):
            return method(layer, x, *source, **keywords)
        if offset is None or not isinstance(stored, tuple):
            raise JaxbartError("Give a cache from empty_cache and an offset to write at together.")
        cache = _view(KeyValues(*stored), offset, x, keywords)
        y = method(layer, x, *source, **keywords | {"cache": cache})
        fits = jnp.reshape(offset, (-1, 1, 1)) + x.shape[-2] <= cache.key_positions.shape[-1]
        return jnp.where(fits, y, jnp.nan), cache.entries["0"]

    return call  # type: ignore[return-value]


def _view(stored: KeyValues, offset: Offset, x: Array, given: dict[str, Any]) -> Cache:
    """By default a token's position is its place in the cache, and it sees all places before."""
    rows, slots = x.shape[-2], jnp.arange(stored.key.shape[-2])
    places = jnp.reshape(offset, (-1, 1)) + jnp.arange(rows)
    visible = slots <= places[..., None]
    positions, key_positions = given.get("positions"), given.get("key_positions")
    if key_positions is None and positions is not None:
        # Beams share the cache, but each row's past is in order, and ends at the row's position.
        seen = visible & as_mask(given.get("mask"), x.shape[:-1]).dense(rows, len(slots))
        later = seen.sum(-1, keepdims=True) - seen.cumsum(-1)
        counted = jnp.where(seen, positions[..., None] - later, 0).max(-2)
        key_positions = jnp.where((positions == places).all(-1, keepdims=True), slots, counted)
    return Cache(
        positions=places if positions is None else positions,
        key_positions=slots if key_positions is None else key_positions,
        offset=offset,
        visible=visible,
        entries={"0": stored},
    )
