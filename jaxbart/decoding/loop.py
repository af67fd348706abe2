"""The one decoding loop. It knows a model only as a step function.

A pass appends rows to the model's cache, and each row attends to its ancestors through a mask:
one row for greedy decoding, one per beam, the prompt's tokens, or drafts. The cache is never
reordered. Beams inherit a mask instead, and the next pass overwrites rejected drafts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxbart.decoding.beam import extend_beams
from jaxbart.decoding.drafts import draft
from jaxbart.decoding.plan import Plan
from jaxbart.decoding.processors import NO_TOKEN, resolve_bounds
from jaxbart.decoding.sampler import extend_samples
from jaxbart.decoding.search import Search, begin_search


class Rows(NamedTuple):
    """The work of one pass. Row `r` of an input belongs in its cache slot `offset + r`."""

    tokens: Int[Array, "batch rows"]
    positions: Int[Array, "batch rows"]
    mask: Bool[Array, "batch rows slots"]  # A row's ancestors, and its own slot.
    offset: Int[Array, " batch"]
    live: Bool[Array, "batch rows"]  # The other rows' logits are not read.


Step = Callable[[Any, Rows], tuple[Float[Array, "batch rows vocab"], Any]]


class State(NamedTuple):
    cache: Any
    search: Search  # One for each input.
    ancestry: Bool[Array, "batch lanes slots"]  # The slots that hold each lane's past.


def shared_prompts(plan: Plan, batch: int) -> Int[Array, "batch prompt"]:
    return jnp.broadcast_to(plan.prompt, (batch, len(plan.prompt)))


def begin(
    plan: Plan,
    cache: Any,
    prompts: Int[Array, "batch prompt"],
    source: Int[Array, "batch source"],
    keys: Array,
) -> State:
    """The state before the first pass, given a cache that `prefill` has seen."""
    search = jax.vmap(partial(begin_search, plan))(prompts, source, keys)
    in_prompt = jnp.arange(plan.slots) < search.prompt_length[:, None, None] - 1
    return State(cache, search, jnp.broadcast_to(in_prompt, (len(keys), plan.lanes, plan.slots)))


def prefill(step: Step, cache: Any, prompts: Int[Array, "batch prompt"], slots: int) -> Any:
    """Store each prompt in one pass, once for all lanes. Its last token is left for the loop."""
    batch, length = prompts[:, 1:].shape
    if length == 0:
        return cache
    rows = Rows(
        tokens=jnp.maximum(prompts[:, :-1], 0),
        positions=jnp.broadcast_to(jnp.arange(length), (batch, length)),
        mask=jnp.broadcast_to(jnp.tri(length, slots, dtype=bool), (batch, length, slots)),
        offset=jnp.zeros(batch, jnp.int32),
        live=prompts[:, 1:] != NO_TOKEN,
    )
    return step(cache, rows)[1]


def run(
    step: Step, plan: Plan, state: State, proceed: Callable[[State], Array], passes_per_check: int
) -> State:
    """Scan passes for as long as `proceed` holds. Inputs that are done stay as they are.

    An accelerator waits for the host at each check but not within a scan.
    """

    def scan_passes(state: State) -> State:
        return lax.scan(
            lambda state, _: (one_pass(step, plan, state), None), state, length=passes_per_check
        )[0]

    return lax.while_loop(proceed, scan_passes, state)


def one_pass(step: Step, plan: Plan, state: State) -> State:
    """Run the model once, then extend each search for as long as its logits are known."""
    with jax.named_scope("draft"):
        rows = jax.vmap(partial(_lay_out_rows, plan))(state.search, state.ancestry)
    logits, cache = step(state.cache, rows)
    with jax.named_scope("search"):
        extend = jax.vmap(partial(_extend_search, plan))
        search, ancestry = extend(state.search, state.ancestry, rows, logits.astype(jnp.float32))
    return State(cache, search, ancestry)


def _lay_out_rows(plan: Plan, search: Search, ancestry: Bool[Array, "lanes slots"]) -> Rows:
    """One input's rows: a chain of `depth` tokens for each lane, the lanes interleaved."""
    prompt = search.prompt_length
    plan = resolve_bounds(plan, prompt)
    tokens, live = draft(plan, search)
    offset = prompt - 1 + (search.length - prompt) * plan.lanes
    depth, lane = jnp.divmod(jnp.arange(plan.depth * plan.lanes), plan.lanes)
    slot_depth, slot_lane = jnp.divmod(jnp.arange(plan.slots) - offset, plan.lanes)
    in_chain = (slot_lane == lane[:, None]) & (slot_depth >= 0) & (slot_depth <= depth[:, None])
    positions = jnp.minimum(search.length - 1 + depth, plan.max_length - 2)
    return Rows(tokens.ravel(), positions, ancestry[lane] | in_chain, offset, live.ravel())


class _Progress(NamedTuple):
    search: Search
    ancestry: Bool[Array, "lanes slots"]
    row: Int[Array, " lanes"]  # Where each lane's next logits are.
    known: Bool[Array, ""]  # Whether this pass has them for every live lane.


def _extend_search(
    plan: Plan, search: Search, ancestry: Array, rows: Rows, logits: Float[Array, "rows vocab"]
) -> tuple[Search, Array]:
    plan = resolve_bounds(plan, search.prompt_length)
    extend = extend_beams if plan.is_beam_search else extend_samples

    def add_token(progress: _Progress) -> _Progress:
        known_logits = logits[progress.row] if plan.depth > 1 else logits
        search, parents = extend(plan, progress.search, known_logits)
        parent_row = progress.row[parents]
        row = parent_row + plan.lanes
        newest = search.running.tokens[:, search.length - 1]
        drafted = (row < len(logits)) & rows.live[row] & (rows.tokens[row] == newest)
        known = ~search.done & (drafted | ~search.live).all()
        search = search._replace(last_hit=jnp.where(known, search.length, search.last_hit))
        return _Progress(search, rows.mask[parent_row], row, known)

    start = _Progress(search, ancestry, jnp.arange(plan.lanes, dtype=jnp.int32), ~search.done)
    if plan.depth > 1:
        end = lax.while_loop(lambda progress: progress.known, add_token, start)
    else:
        end = jax.tree.map(partial(lax.select, start.known), add_token(start), start)
    return end.search, end.ancestry
