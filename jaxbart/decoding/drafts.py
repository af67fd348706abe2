"""Guess each beam's next tokens by copying from the source, as summaries mostly do.

A guess only saves a step when the search then picks that very token, so it cannot change a result.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxbart.decoding.plan import Plan
from jaxbart.decoding.processors import NO_TOKEN, History
from jaxbart.decoding.search import Search

_LONGEST_MATCH = 8
_DRAFTS_PER_MATCHED_TOKEN = 3
_PATIENCE = 6  # After this many tokens with no accepted draft, a match of one token is ignored.


def copy_from_source(
    history: History, count: int, shortest_match: Array | int = 1
) -> Int[Array, " count"]:
    """What follows the longest match of the output's end in the source, or NO_TOKEN.

    A short match is a weak guess, so it is trusted for only a few tokens.
    """
    size = history.source.shape[0]
    source = jnp.pad(history.source, (_LONGEST_MATCH, count), constant_values=NO_TOKEN)
    suffix = history.last(_LONGEST_MATCH)
    unbroken, matched = jnp.ones(size, bool), jnp.zeros(size, jnp.int32)
    for back in range(_LONGEST_MATCH):
        token = suffix[-1 - back]
        unbroken &= (source[_LONGEST_MATCH - back :][:size] == token) & (token != NO_TOKEN)
        matched += unbroken
    following = source[_LONGEST_MATCH + matched.argmax() + 1 + jnp.arange(count)]
    trusted = jnp.arange(count) < _DRAFTS_PER_MATCHED_TOKEN * matched.max()
    return jnp.where(trusted & (matched.max() >= shortest_match), following, NO_TOKEN)


def draft(
    plan: Plan, search: Search
) -> tuple[Int[Array, "depth beams"], Bool[Array, "depth beams"]]:
    """Each beam's newest token and then its drafts, and which of them are worth computing."""
    tokens = search.running.tokens[None, :, search.length - 1]
    if plan.depth > 1:
        shortest_match = jnp.where(search.length - search.last_hit < _PATIENCE, 1, 2)

        def draft_beam(beam: Array) -> Array:
            history = History(beam, search.length, search.source)
            return copy_from_source(history, plan.depth - 1, shortest_match)

        tokens = jnp.concatenate([tokens, jax.vmap(draft_beam, out_axes=1)(search.running.tokens)])
    # Beams advance together, so a draft is useless unless every live beam has one that deep.
    complete = ((tokens != NO_TOKEN) | ~search.live).all(-1)
    fits = search.length + jnp.arange(plan.depth) < jnp.minimum(plan.max_length, plan.give_up_at)
    return jnp.maximum(tokens, 0), (complete & fits)[:, None] & search.live
