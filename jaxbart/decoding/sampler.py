"""Greedy decoding and sampling: every beam picks its own next token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxbart.backends import operations
from jaxbart.decoding.plan import Plan
from jaxbart.decoding.search import Hypotheses, Search, ends_sequence, process

_BLOCK = 256


def draw_tokens(key: Array, scores: Float[Array, "beams vocab"]) -> Int[Array, " beams"]:
    """Sample from the softmax of the scores: first a block of tokens, and then a token in it.

    A draw takes a random number for each candidate, and one for every token of a vocabulary would
    take a CPU as long as a small model's step.
    """
    beams, vocab = scores.shape
    blocks = jnp.pad(scores, ((0, 0), (0, -vocab % _BLOCK)), constant_values=-jnp.inf)
    blocks = blocks.reshape(beams, -1, _BLOCK)
    noise = jax.random.gumbel(key, (beams, _BLOCK + blocks.shape[1]), scores.dtype)
    block = (jax.nn.logsumexp(blocks, -1) + noise[:, _BLOCK:]).argmax(-1)
    return block * _BLOCK + (blocks[jnp.arange(beams), block] + noise[:, :_BLOCK]).argmax(-1)


def extend_samples(
    plan: Plan, search: Search, logits: Float[Array, "beams vocab"]
) -> tuple[Search, Int[Array, " beams"]]:
    """Add a token to each live beam. Returns the search and each beam's parent: itself."""
    scores = process(plan, search, logits)
    if plan.do_sample:
        tokens = draw_tokens(search.next_key, scores)
    else:
        tokens = operations.top_k(scores, 1)[1][:, 0]
    tokens = tokens.astype(jnp.int32)
    beams = jnp.arange(plan.beams, dtype=jnp.int32)
    log_probs = logits[beams, tokens] - operations.log_sum_exp(logits)
    grown = search.running.append(plan, search.length, tokens, log_probs, search.running.scores)

    chose = search.live & (scores[beams, tokens] > -jnp.inf)  # Processors may have banned all.
    ended = chose & (ends_sequence(plan, search, tokens) | grown.have_stopped(plan))
    finished: Hypotheses = jax.tree.map(
        lambda new, old: jax.vmap(jnp.where)(ended, new, old), grown, search.finished
    )
    continues = chose & ~ended
    running = grown._replace(scores=jnp.where(continues, grown.scores, -jnp.inf))
    length, done = search.length + 1, ~continues.any()
    return search._replace(running=running, finished=finished, length=length, done=done), beams
