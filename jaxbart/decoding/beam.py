"""Beam search by the rules of `transformers`: plain, sampled, diverse, or with required phrases."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxbart.backends import operations
from jaxbart.decoding.phrases import Phrases, allocate_beams
from jaxbart.decoding.plan import Plan
from jaxbart.decoding.processors import NO_TOKEN, PenalizeChosen
from jaxbart.decoding.search import Hypotheses, Search, ends_sequence, process

Logits = Float[Array, "beams vocab"]
Parents = Int[Array, " beams"]


def extend_beams(plan: Plan, search: Search, logits: Logits) -> tuple[Search, Parents]:
    """Replace the beams by their best continuations. Returns the search and each beam's parent."""
    if plan.groups > 1:
        return _extend_groups(plan, search, logits)
    candidates, parents = _continuations(plan, search, logits)
    search, kept = _select(plan, search, candidates)
    return search._replace(done=_is_settled(plan, search, search.running.scores.max())), parents[
        kept
    ]


def _continuations(
    plan: Plan, search: Search, logits: Logits
) -> tuple[Hypotheses, Int[Array, " candidate"]]:
    """Enough candidates, first choice first, that all beams are left if every EOS is chosen."""
    normalizer = operations.log_sum_exp(logits)
    scores = process(plan, search, logits - normalizer[:, None])
    wanted = plan.beams * max(2, 1 + len(plan.eos_ids))
    per_beam = min(wanted, logits.shape[-1])
    count = min(wanted, plan.beams * per_beam)
    so_far = jnp.where(search.live, search.running.scores, -jnp.inf)[:, None]

    if plan.do_sample:
        # The top-k after Gumbel noise are a sample without replacement (Kool et al. 2019).
        noise = jax.random.gumbel(search.next_key, scores.shape)
        noisy, tokens = operations.top_k(scores + noise, per_beam)
        totals = so_far + jnp.take_along_axis(scores, tokens, -1)
        drawn = lax.top_k((so_far + noisy).ravel(), count)[1]
        best = drawn[jnp.argsort(-totals.ravel()[drawn])]
    elif plan.phrases is not None:
        tokens = operations.top_k(scores, per_beam)[1]
        tokens, missing, allowed = _with_phrase_tokens(plan, plan.phrases, search, tokens)
        totals = jnp.where(allowed, so_far + jnp.take_along_axis(scores, tokens, -1), -jnp.inf)
        best = allocate_beams(totals.ravel(), missing.ravel())[:count]
    else:
        gains, tokens = operations.top_k(scores, per_beam)
        totals = so_far + gains
        best = lax.top_k(totals.ravel(), count)[1]

    parents, tokens = best // tokens.shape[-1], tokens.ravel()[best]
    log_probs = logits[parents, tokens] - normalizer[parents]
    grown = search.running.take(parents)
    return grown.append(plan, search.length, tokens, log_probs, totals.ravel()[best]), parents


def _with_phrase_tokens(
    plan: Plan, phrases: Phrases, search: Search, best_tokens: Int[Array, "beams best"]
) -> tuple[Array, Array, Array]:
    """Add the tokens that continue a phrase to each beam's best.

    Returns:
        The tokens; how many tokens of the phrases would be missing after each; and whether it is
        allowed. A sequence may not end with any missing, nor leave too few positions for them.
    """
    is_generated = jnp.arange(plan.capacity) >= search.prompt_length
    positions_left = jnp.maximum(plan.max_length - search.length - 1 - plan.closing_tokens, 0)

    def for_beam(history: Array, tokens: Array) -> tuple[Array, Array, Array]:
        progress = phrases.progress(jnp.where(is_generated, history, NO_TOKEN), search.length)
        tokens = jnp.concatenate([tokens, phrases.next_tokens(progress)])
        after = jax.vmap(phrases.after, (None, 0))(progress, tokens)
        missing = jax.vmap(phrases.missing_tokens)(after)
        most_missing = jnp.where(ends_sequence(plan, search, tokens), 0, positions_left)
        # A model that would rather end has only filler to add, so the phrases must come now.
        fewer = jnp.maximum(phrases.missing_tokens(progress) - 1, 0)
        would_end = (tokens[0] == plan.eos_ids).any()
        fits = (missing <= most_missing) & ~(would_end & (missing > fewer))
        is_new = (tokens != NO_TOKEN) & ~jnp.tril(tokens[:, None] == tokens, -1).any(-1)
        return tokens.clip(0), missing, fits & is_new & jax.vmap(phrases.is_in_order)(after)

    return jax.vmap(for_beam)(search.running.tokens, best_tokens)


def _select(plan: Plan, search: Search, candidates: Hypotheses) -> tuple[Search, Parents]:
    """Sort candidates into finished and running ones. Returns the indices of the running too."""
    ended = ends_sequence(plan, search, candidates.tokens[:, search.length])
    ended |= candidates.have_stopped(plan)
    places, length = jnp.arange(len(ended)), search.length + 1

    scores = jnp.where(ended, -jnp.inf, candidates.scores)
    # With required phrases, the candidates' order counts and not their scores.
    claims = scores if plan.phrases is None else jnp.where(scores > -jnp.inf, -places, -jnp.inf)
    kept = lax.top_k(claims, plan.beams)[1]
    running = candidates.take(kept)._replace(scores=scores[kept])

    # A candidate may finish only if it would have been a beam.
    finishes = ended & (places < plan.beams)
    final_scores = jnp.where(
        finishes, candidates.scores / _length_penalty(plan, search, length), -jnp.inf
    )
    pool: Hypotheses = jax.tree.map(
        lambda *parts: jnp.concatenate(parts),
        search.finished,
        candidates._replace(scores=final_scores),
    )
    finished = pool.take(lax.top_k(pool.scores, plan.beams)[1])
    return search._replace(running=running, finished=finished, length=length), kept


def _extend_groups(plan: Plan, search: Search, logits: Logits) -> tuple[Search, Parents]:
    """Diverse beam search (Vijayakumar et al. 2018).

    Each group is a beam search of its own, and is penalised for the tokens that earlier groups
    have just chosen. A group that is done has no live beam.
    """
    size = plan.beams // plan.groups

    def extend_group(chosen: Array, group: Any) -> tuple[Array, Any]:
        first, running, finished, logits = group
        penalty = PenalizeChosen(chosen, plan.diversity_penalty)
        own_plan = replace(plan, beams=size, processors=(penalty, *plan.processors))
        own = search._replace(running=running, finished=finished)
        candidates, parents = _continuations(own_plan, own, logits)
        own, kept = _select(own_plan, own, candidates)
        newest = jnp.where(own.live, own.running.tokens[:, search.length], NO_TOKEN)
        is_done = _is_settled(own_plan, own, candidates.scores[0])
        running = own.running._replace(scores=jnp.where(is_done, -jnp.inf, own.running.scores))
        chosen = lax.dynamic_update_slice(chosen, newest, (first,))
        return chosen, (running, own.finished, first + parents[kept])

    groups = jax.tree.map(
        lambda x: x.reshape(plan.groups, size, *x.shape[1:]),
        (search.running, search.finished, logits),
    )
    firsts = jnp.arange(0, plan.beams, size, dtype=jnp.int32)
    none_chosen = jnp.full_like(search.running.tokens[:, 0], NO_TOKEN)
    _, extended = lax.scan(extend_group, none_chosen, (firsts, *groups))
    running, finished, parents = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), extended)
    search = search._replace(running=running, finished=finished, length=search.length + 1)
    return search._replace(done=~search.live.any()), parents


def _length_penalty(plan: Plan, search: Search, length: Array | int) -> Array:
    """generated ** length_penalty, or Wu et al. 2016's ((5 + generated) / 6) ** alpha."""
    generated = jnp.float32(length - search.prompt_length)
    return jnp.power(
        (plan.length_offset + generated) / (plan.length_offset + 1), plan.length_exponent
    )


def _is_settled(plan: Plan, search: Search, best_score: Array) -> Bool[Array, ""]:
    """Whether the search should stop, by the rule that `early_stopping` names."""
    # Few beams have all the required phrases, so waiting for all to finish would take too long.
    last = plan.beams if plan.phrases is None else plan.returned
    worst_finished = search.finished.scores[last - 1]  # -inf until that many have finished.
    best_length = search.length
    if plan.early_stopping == "never":
        best_length = jnp.where(plan.length_exponent > 0, plan.max_length, search.length)
    may_improve = best_score / _length_penalty(plan, search, best_length) > worst_finished
    # The first to finish with required phrases are those that forced them in at the start.
    if plan.early_stopping is True and plan.phrases is None:
        return ~may_improve | (worst_finished > -jnp.inf)
    return ~may_improve
