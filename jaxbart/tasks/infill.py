"""Keep a decoder to its masked source, so that it is free only where a mask stands."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxbart.decoding.processors import NO_TOKEN, History, Scores, pytree

LONGEST_SPAN = 12


class Cursor(NamedTuple):
    place: Int[Array, ""]  # The source token to be copied next, or the mask being filled.
    filled: Int[Array, ""]  # How many tokens that mask has had.


def follow(tokens: Array, source: Array, mask_id: int) -> tuple[Cursor, Int[Array, " token"]]:
    """Where `tokens` have got to in `source`, and the place that each of them copied or filled.

    A span has at least one token, and ends at the first that is the one after its mask.
    """

    def take(cursor: Cursor, token: Array) -> tuple[Cursor, Array]:
        in_span = source[cursor.place] == mask_id
        leaves = in_span & (cursor.filled > 0) & (token == source[cursor.place + 1])
        stays = in_span & ~leaves
        moved = Cursor(cursor.place + leaves + ~stays, (cursor.filled + 1) * stays)
        kept = Cursor(
            *(jnp.where(token == NO_TOKEN, a, b) for a, b in zip(cursor, moved, strict=True))
        )
        return kept, cursor.place + leaves

    return lax.scan(take, Cursor(jnp.int32(0), jnp.int32(0)), tokens)


@pytree
class KeepToSource:
    """A logits processor. Copied tokens keep their probability, which shows how a span fits."""

    mask_id: int
    special_ids: Int[Array, " id"]

    def __call__(self, scores: Scores, history: History) -> Scores:
        cursor, _ = follow(history.tokens[1:], history.source, self.mask_id)
        in_span, ids = history.source[cursor.place] == self.mask_id, jnp.arange(len(scores))
        next_copy = history.source[cursor.place + in_span]
        fills = (
            in_span & (cursor.filled < LONGEST_SPAN) & (ids[:, None] != self.special_ids).all(-1)
        )
        copies = ~in_span | (cursor.filled > 0)
        return jnp.where(jnp.where(ids == next_copy, copies, fills), scores, -jnp.inf)
