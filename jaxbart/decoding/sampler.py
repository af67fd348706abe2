"""Greedy decoding and sampling: every lane picks its own next token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxbart.decoding.plan import Plan
from jaxbart.decoding.search import Hypotheses, Search, ends_sequence, process


def extend_samples(
    plan: Plan, search: Search, logits: Float[Array, "lanes vocab"]
) -> tuple[Search, Int[Array, " lanes"]]:
    """Add a token to each live lane. Returns the search and each lane's parent: itself."""
    scores = process(plan, search, logits)
    if plan.do_sample:
        # Keyed by position, so that drafts and neighbours in a batch cannot shift the draws.
        tokens = jax.random.categorical(jax.random.fold_in(search.key, search.length), scores)
    else:
        tokens = scores.argmax(-1)
    tokens = tokens.astype(jnp.int32)
    lanes = jnp.arange(plan.lanes, dtype=jnp.int32)
    log_probs = logits[lanes, tokens] - jax.nn.logsumexp(logits, axis=-1)
    grown = search.running.append(search.length, tokens, log_probs, search.running.scores)

    chose = search.live & (scores[lanes, tokens] > -jnp.inf)  # Processors may have banned all.
    ended = chose & ends_sequence(plan, search, tokens)
    finished: Hypotheses = jax.tree.map(
        lambda new, old: jax.vmap(jnp.where)(ended, new, old), grown, search.finished
    )
    continues = chose & ~ended
    running = grown._replace(scores=jnp.where(continues, grown.scores, -jnp.inf))
    length, done = search.length + 1, ~continues.any()
    return search._replace(running=running, finished=finished, length=length, done=done), lanes
