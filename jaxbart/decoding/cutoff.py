"""Where top-k, top-p and typical sampling cut off the scores, found without sorting them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Num, UInt32

from jaxbart.backends import operations

_SHORTLIST = 64  # As many as the CPU's kernel finds in one pass. The usual top_k is 50.
_BITS = 32

Scores = Float[Array, " vocab"]
Weights = Num[Array, " vocab"]
Rank = UInt32[Array, ""]


def keep_best(scores: Scores, weights: Weights, wanted: float) -> Scores:
    """Keep the fewest best scores whose `weights` reach `wanted`, and any that tie with them."""
    cutoff = lax.platform_dependent(
        cpu=partial(_cutoff_on_cpu, scores, weights, wanted),
        default=partial(_cutoff_on_accelerator, scores, weights, wanted),
    )
    return jnp.where(_ranks(scores) >= cutoff, scores, -jnp.inf)


def _cutoff_on_cpu(scores: Scores, weights: Weights, wanted: float) -> Rank:
    """It usually lies among the few best. If not, each of its bits takes a pass over the scores."""
    best, ids = operations.top_k(scores, min(_SHORTLIST, len(scores)))
    ranks = _ranks(best)
    totals = jnp.where(ranks >= ranks[:, None], weights[ids], 0).sum(-1)
    cutoff = jnp.where(totals >= wanted, ranks, 0).max()

    def next_bit(done: Array, cutoff: Rank) -> Rank:
        return _with_digit(scores, weights, wanted, cutoff, jnp.uint32(_BITS - 1 - done), bits=1)

    # A branch would not do, since under `vmap` both of its sides run.
    return lax.fori_loop(0, jnp.where(cutoff > 0, 0, _BITS), next_bit, cutoff)


def _cutoff_on_accelerator(scores: Scores, weights: Weights, wanted: float) -> Rank:
    """It pays for each pass and not for each comparison, so a pass finds four bits."""

    def next_digit(cutoff: Rank, shift: Array) -> tuple[Rank, None]:
        return _with_digit(scores, weights, wanted, cutoff, shift, bits=4), None

    shifts = jnp.arange(0, _BITS, 4, dtype=jnp.uint32)
    return lax.scan(next_digit, jnp.zeros_like(scores[0], jnp.uint32), shifts, reverse=True)[0]


def _with_digit(
    scores: Scores, weights: Weights, wanted: float, cutoff: Rank, shift: Array, *, bits: int
) -> Rank:
    """`cutoff` with the highest digit at `shift` that still keeps the `wanted` weight."""
    ranks, digits = _ranks(scores), range(1, 2**bits)
    kept = [jnp.where(ranks >= cutoff | digit << shift, weights, 0) for digit in digits]
    zeros, add = [np.zeros((), weights.dtype)] * len(kept), partial(jax.tree.map, jnp.add)
    totals = lax.reduce(kept, zeros, add, [0]) if len(kept) > 1 else [kept[0].sum()]
    return cutoff | (jnp.stack(totals) >= wanted).sum(dtype=jnp.uint32) << shift


def _ranks(scores: Float[Array, " score"]) -> UInt32[Array, " score"]:
    """Whole numbers that are ordered as the scores are."""
    bits, sign = lax.bitcast_convert_type(scores, jnp.uint32), jnp.uint32(1 << 31)
    return jnp.where(bits >= sign, ~bits, bits | sign)
