"""Logits processors that keep a state for each sequence.

The search stores a state beside its sequence's tokens. So it follows its beam, and only tokens that
were chosen change it, and never a draft that was rejected.
"""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxbart.decoding.automaton import MAY_END, SILENT, SINK, START
from jaxbart.decoding.choices import END
from jaxbart.decoding.processors import History, Scores, pytree, static
from jaxbart.errors import JaxbartError

Token = Int[Array, ""]
State = Int[Array, ""]


class KeepsState:
    """What the search asks of such a processor, for one sequence."""

    def first_state(self) -> Any:
        raise NotImplementedError

    def next_state(self, state: Any, token: Token) -> Any:
        raise NotImplementedError

    def __call__(self, scores: Scores, history: History, state: Any) -> Scores:
        raise NotImplementedError


@pytree
class StatefulProcessor(KeepsState):
    """A logits processor with a state of its own for each beam. Give it in `logits_processor`.

    Attributes:
        process: `(scores, history, state) -> scores`.
        update: `(state, token) -> state`, for each generated token. The shapes must not change.
        initial: the state before the first token: a number, an array, or a pytree of them. It is
            traced, so another value compiles nothing.

    Examples:
        >>> def within_budget(scores, history, left):  # Each token costs its id.
        ...     return jnp.where(jnp.arange(len(scores)) <= left, scores, -jnp.inf)
        >>> budget = StatefulProcessor(within_budget, lambda left, token: left - token, initial=7)
        >>> options = Options(decoder_start_token_id=0, max_new_tokens=4, logits_processor=[budget])
        >>> def step(cache, rows):  # Prefers the highest id.
        ...     return jnp.broadcast_to(jnp.arange(4.0), (*rows.tokens.shape, 4)), cache
        >>> generate(step, lambda slots: None, options, source=jnp.full((1, 1), -1)).tokens.tolist()
        [[[3, 3, 1, 0]]]
    """

    process: Callable[[Scores, History, Any], Scores]
    update: Callable[[Any, Token], Any]
    initial: Any

    def first_state(self) -> Any:
        """`initial`, as arrays."""
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self.initial)

    def next_state(self, state: Any, token: Token) -> Any:
        """What `update` gives, if it has the state's types and shapes.

        Args:
            state: the sequence's state so far.
            token: the one that was just generated.
        """
        updated = jax.tree.map(jnp.asarray, self.update(state, token))
        before, after = (
            jax.tree.map(lambda x: x.dtype.name + str(x.shape), y) for y in (state, updated)
        )
        if before != after:
            raise JaxbartError(
                f"A StatefulProcessor's update turns the state {before} into {after}; give "
                "initial the types and shapes that update returns."
            )
        return updated

    def __call__(self, scores: Scores, history: History, state: Any) -> Scores:
        return self.process(scores, history, state)


@pytree
class KeepToChoices(KeepsState):
    """Allow only tokens that continue one of the choices, and EOS only after a whole one.

    `tokens`, `first_child` and `most_children` are those of `Choices`. The state is a node.
    """

    tokens: Int[np.ndarray, " node"]
    first_child: Int[np.ndarray, " node"]
    eos_ids: Int[np.ndarray, " id"]
    prompt_length: Any
    forces_bos: bool
    most_children: int = static()

    def first_state(self) -> State:
        """-1 stands for the place of a forced BOS, which comes before the root."""
        return -jnp.int32(self.forces_bos & (self.prompt_length == 1))

    def next_state(self, node: State, token: Token) -> State:
        child = jnp.asarray(self.first_child)[node] + (self._children(node) == token).argmax()
        return jnp.where(node < 0, 0, child).astype(jnp.int32)

    def __call__(self, scores: Scores, history: History, node: State) -> Scores:
        children = self._children(node)
        allowed = jnp.concatenate([children, jnp.where(children[0] == END, self.eos_ids, END)])
        allowed = jnp.where(allowed >= 0, allowed, len(scores))
        kept = scores.at[allowed].get(mode="clip")
        return jnp.full_like(scores, -jnp.inf).at[allowed].set(kept, mode="drop")

    def _children(self, node: State) -> Int[Array, " child"]:
        """Their tokens, and then numbers below END."""
        first, end = lax.dynamic_slice_in_dim(self.first_child, node, 2)
        tokens = lax.dynamic_slice_in_dim(self.tokens, first, self.most_children)
        return jnp.where(jnp.arange(self.most_children) < end - first, tokens, END - 1)


@pytree
class _Walk(KeepsState):
    """The arrays of an `Automaton`. As `size` is static, a server can free one size's programs."""

    table: Int[np.ndarray, " entry"]
    column_of: Int[np.ndarray, " vocab"]
    columns: int
    size: int = static()

    def first_state(self) -> State:
        return jnp.int32(START)

    def next_state(self, state: State, token: Token) -> State:
        column = jnp.asarray(self.column_of)[token]
        return jnp.where(column == SILENT, state, self._entry(state, column)).astype(jnp.int32)

    def _entry(self, state: State, column: Any) -> Array:
        places = state * self.columns + column
        entries = jnp.asarray(self.table).at[places]
        return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


@pytree
class KeepToPattern(_Walk):
    """Allow only tokens after which the text can still match, and EOS only once it does."""

    eos_ids: Int[np.ndarray, " id"] = field(kw_only=True)

    def __call__(self, scores: Scores, history: History, state: State) -> Scores:
        ends = jnp.where(self._entry(state, MAY_END) != SINK, scores[self.eos_ids], -jnp.inf)
        allowed = self._entry(state, self.column_of) != SINK
        return jnp.where(allowed, scores, -jnp.inf).at[self.eos_ids].set(ends)


@pytree
class WatchForStops(_Walk):
    """It changes no score. The search ends a sequence whose state is SINK."""

    def __call__(self, scores: Scores, history: History, state: State) -> Scores:
        return scores
