"""One input's search, in the form that the sampler and beam search share.

Independent samples count as beams here. All of a search's beams are equally long.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.decoding.automaton import SINK
from jaxbart.decoding.plan import Plan
from jaxbart.decoding.processors import NO_TOKEN, History, resolve_bounds
from jaxbart.decoding.stateful import KeepsState, WatchForStops


class Hypotheses(NamedTuple):
    tokens: Int[Array, "beams capacity"]  # From the start token on; NO_TOKEN after the end.
    log_probs: Float[Array, "beams capacity"]  # The model's own, before any processor.
    scores: Float[Array, " beams"]  # What the search ranks by; -inf marks an empty beam.
    states: tuple[Any, ...]  # Of each of the plan's `stateful` processors, for each beam.

    def take(self, beams: Int[Array, " beams"]) -> "Hypotheses":
        return jax.tree.map(lambda array: array[beams], self)

    def append(
        self, plan: Plan, place: Array, tokens: Array, log_probs: Array, scores: Array
    ) -> "Hypotheses":
        pairs = zip(plan.stateful, self.states, strict=True)
        states = tuple(jax.vmap(processor.next_state)(own, tokens) for processor, own in pairs)
        written = self.tokens.at[:, place].set(tokens), self.log_probs.at[:, place].set(log_probs)
        return Hypotheses(*written, scores, states)

    def have_stopped(self, plan: Plan) -> Bool[Array, " beams"]:
        """Whether each has a stop string."""
        pairs = zip(plan.stateful, self.states, strict=True)
        found = [own == SINK for processor, own in pairs if isinstance(processor, WatchForStops)]
        return found[0] if found else jnp.zeros_like(self.scores, bool)


class Search(NamedTuple):
    running: Hypotheses
    finished: Hypotheses
    prompt_length: Int[Array, ""]
    length: Int[Array, ""]
    last_hit: Int[Array, ""]  # The length when a draft was last accepted.
    done: Bool[Array, ""]
    source: Int[Array, " source"]
    key: Array
    input_index: Int[Array, ""]

    @property
    def live(self) -> Bool[Array, " beams"]:
        return (self.running.scores > -jnp.inf) & ~self.done

    @property
    def next_key(self) -> Array:
        """By input and position, so that drafts and neighbours in a batch cannot shift a draw."""
        return jax.random.fold_in(jax.random.fold_in(self.key, self.input_index), self.length)


def begin_search(plan: Plan, source: Int[Array, " source"], key: Array, index: Array) -> Search:
    shape, prompt = (plan.beams, plan.capacity), jnp.asarray(plan.prompt)
    tokens = jnp.full(shape, NO_TOKEN, jnp.int32).at[:, : len(prompt)].set(prompt)
    length = (prompt != NO_TOKEN).sum(dtype=jnp.int32)
    stateful = resolve_bounds(plan.stateful, length)
    states = tuple(jax.vmap(x.first_state, axis_size=plan.beams)() for x in stateful)
    no_scores = jnp.full(plan.beams, -jnp.inf, jnp.float32)
    empty = Hypotheses(tokens, jnp.zeros(shape, jnp.float32), no_scores, states)
    # A group's beams begin alike, so all but one would only duplicate its candidates.
    stride = plan.beams // plan.groups if plan.is_beam_search else 1
    running = empty._replace(scores=empty.scores.at[::stride].set(0))
    return Search(running, empty, length, length, length, jnp.bool(False), source, key, index)


def process(
    plan: Plan, search: Search, scores: Float[Array, "beams vocab"]
) -> Float[Array, "beams vocab"]:
    """Apply the logits processors, to each beam with its own history."""

    def process_beam(scores: Array, tokens: Array, states: tuple[Any, ...]) -> Array:
        history = History(tokens, search.length, search.source, search.input_index)
        unused = iter(states)
        for processor in plan.processors:
            if isinstance(processor, KeepsState):
                scores = processor(scores, history, next(unused))
            else:
                scores = processor(scores, history)
        return scores

    return jax.vmap(process_beam)(scores, search.running.tokens, search.running.states)


def ends_sequence(plan: Plan, search: Search, tokens: Int[Array, " n"]) -> Bool[Array, " n"]:
    return (tokens[:, None] == plan.eos_ids).any(-1) | (search.length + 1 >= plan.max_length)


def give_up_if_due(plan: Plan, search: Search) -> Search:
    """End a search that has outgrown its cache. What it has finished so far might not be best."""
    is_due = ~search.done & (search.length >= plan.give_up_at)
    scores = jnp.where(is_due, -jnp.inf, search.finished.scores)
    finished = search.finished._replace(scores=scores)
    return search._replace(finished=finished, done=search.done | is_due)
