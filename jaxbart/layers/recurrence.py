"""Layers that keep a state of fixed size, as linear attention and state-space models do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxbart.errors import JaxbartError
from jaxbart.functional.meshes import varying_alike
from jaxbart.layers.cache import Cache
from jaxbart.layers.context import Keywords

Step = Callable[[Any, Any], Any]


def recurrence[State](
    step: Callable[[State, Any], State],
    initial: State,
    inputs: Any,
    *,
    associative: bool = False,
    **context: Unpack[Keywords],
) -> State:
    """The state after each token, where `state = step(state before, the token's inputs)`.

    Each packed example begins from `initial`, and padding is passed over. In decoding, each beam
    and draft goes on from its own parent's state, so a step's time does not grow with the length.

    Args:
        step: for one token of one sequence, so its arrays have no batch axis.
        initial: the state before the first token: any pytree of arrays.
        inputs: any pytree of arrays that begin with the axes `[batch, length]`.
        associative: a token's inputs are a state themselves, and `step` is associative. Whole
            sequences then run as a parallel scan (Blelloch 1990).
        **context: what your layer was given. It reads `positions`, `token_mask` and `cache`.

    Examples:
        >>> packed = jnp.array([[0, 1, 2, 0, 1]])
        >>> recurrence(jnp.add, jnp.zeros(()), jnp.ones((1, 5)), positions=packed).tolist()
        [[1.0, 2.0, 3.0, 1.0, 2.0]]
    """
    for name in context.keys() - {*Keywords.__annotations__, "mask", "memory_mask", "dropout_key"}:
        raise TypeError(f"recurrence takes no argument {name}.")
    initial, cache = jax.tree.map(jnp.asarray, initial), context.get("cache")
    step = partial(_checked_step, step)
    if isinstance(cache, Cache):
        return _decode(step, initial, inputs, cache)

    real, positions = context.get("token_mask"), context.get("positions")
    real = jnp.ones(jax.tree.leaves(inputs)[0].shape[:2], bool) if real is None else real
    starts = real.cumsum(-1) == 1
    starts = real & (starts if positions is None else starts | (positions == 0))
    run = partial(_in_parallel if associative else _in_turn, step, initial)
    for _ in real.shape[:-1]:
        run = jax.vmap(run)
    return run(inputs, starts, real)


def _checked_step(step: Step, state: Any, inputs: Any) -> Any:
    new = step(state, inputs)
    before, after = (jax.tree.map(jnp.shape, x) for x in (state, new))
    if before != after:
        raise JaxbartError(f"step turns a state of shapes {before} into {after}; keep its shapes.")
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, state)


def _where(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), chosen, otherwise)


def _in_turn(step: Step, initial: Any, inputs: Any, starts: Array, real: Array) -> Any:
    def advance(state: Any, token: tuple[Any, Array, Array]) -> tuple[Any, Any]:
        own, is_start, is_real = token
        state = _where(is_real, step(_where(is_start, initial, state), own), state)
        return state, state

    return lax.scan(advance, varying_alike(initial, inputs), (inputs, starts, real))[1]


class _Span(NamedTuple):
    """Some consecutive tokens, as one."""

    state: Any
    has_start: Bool[Array, ""]
    has_token: Bool[Array, ""]


def _in_parallel(step: Step, initial: Any, inputs: Any, starts: Array, real: Array) -> Any:
    def of_token(own: Any, is_start: Array, is_real: Array) -> _Span:
        return _Span(_where(is_start, step(initial, own), own), is_start, is_real)

    def join(left: _Span, right: _Span) -> _Span:
        is_cut_off = right.has_start | ~left.has_token
        state = _where(is_cut_off, right.state, step(left.state, right.state))
        state = _where(right.has_token, state, left.state)
        return _Span(state, left.has_start | right.has_start, left.has_token | right.has_token)

    return lax.associative_scan(jax.vmap(join), jax.vmap(of_token)(inputs, starts, real)).state


class _Recent(NamedTuple):
    """The states of the newest rows, among which the next step's rows have their parents.

    The row in cache position `p` is kept in place `p % kept`.
    """

    states: Any  # Arrays `[batch, kept, ...]`.
    ends: Int[Array, "batch kept"]  # Each one's cache position plus 1, so that 0 is none.


def _decode(step: Step, initial: Any, inputs: Any, cache: Cache) -> Any:
    name, shape = cache.next_name(), jax.tree.leaves(inputs)[0].shape[:2]
    if cache.offset is None:
        states = jax.vmap(partial(_in_turn, step, initial))(
            inputs, jnp.zeros(shape, bool), jnp.ones(shape, bool)
        )
        cache.states[cache.prefix + name] = _Recent(states, jnp.zeros(shape, jnp.int32))
        return states
    rows: Any = (jnp.broadcast_to(cache.offset, shape[:1]), cache.visible, cache.live)
    states, cache.states[cache.prefix + name] = jax.vmap(partial(_from_parents, step, initial))(
        inputs, cache.stored(cache.states, name), *rows
    )
    return states


def _from_parents(
    step: Step,
    initial: Any,
    inputs: Any,
    recent: _Recent,
    offset: Int[Array, ""],
    visible: Bool[Array, "rows slots"],
    live: Bool[Array, " rows"],
) -> tuple[Any, _Recent]:
    """One input's rows. A row's parent is the last one before it that it sees."""
    rows, slots, kept = jnp.arange(len(live)), jnp.arange(visible.shape[-1]), len(recent.ends)
    places = offset + rows
    parents = jnp.where(visible & (slots < places[:, None]), slots, -1).max(-1)

    def earlier_state(parent: Array, is_live: Array) -> Any:
        state = jax.tree.map(lambda x: x[parent % kept], recent.states)
        # Compiled code cannot raise, so a parent that is no longer kept gives NaN.
        is_lost = (recent.ends[parent % kept] != parent + 1) & (parent < offset)
        state = _where(is_lost, jax.tree.map(_not_a_number, state), state)
        return _where(is_live & (parent >= 0), state, initial)

    def advance(states: Any, row: tuple[Array, Array, Any]) -> tuple[Any, None]:
        index, parent, own = row
        start = jnp.where(parent >= offset, parent - offset, index)
        state = step(jax.tree.map(lambda x: x[start], states), own)
        return jax.tree.map(lambda x, new: x.at[index].set(new), states, state), None

    starts = varying_alike(jax.vmap(earlier_state)(parents, live), inputs)
    states, _ = lax.scan(advance, starts, (rows, parents, inputs))
    is_kept = live & (rows > jnp.where(live, rows, 0).max() - kept)
    at = jnp.where(is_kept, places % kept, kept)
    new = _Recent(states, jnp.int32(places + 1))
    return states, jax.tree.map(lambda x, own: x.at[at].set(own, mode="drop"), recent, new)


def _not_a_number(x: Array) -> Array:
    return jnp.full_like(x, math.nan) if jnp.issubdtype(x.dtype, jnp.inexact) else x
