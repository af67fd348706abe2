"""Put new requests into a batch's slots: encode their sources, and prefill their prompts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbart.backends.profile import TOKENS_FOR_ONE_CORE
from jaxbart.decoding.loop import State
from jaxbart.decoding.plan import Plan
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.engine import packing, programs
from jaxbart.engine.examples import Example
from jaxbart.engine.prompts import SHORTEST_KEPT
from jaxbart.engine.requests import Request
from jaxbart.engine.shapes import Shape
from jaxbart.engine.weights import Replica
from jaxbart.layers.tokens import Tokens

_MOST_SOURCES_PER_ROW = 8


def admit(replica: Replica, shape: Shape, state: State, requests: Mapping[int, Request]) -> State:
    """The state with a new search in each slot that `requests` has as a key."""
    slots, own = list(requests), list(requests.values())
    if replica.config.has_encoder:
        for sources, places in packed_sources(replica, [x.source for x in own], shape):
            state = _store_sources(replica, state, sources, places, slots)
    usual = group_size(replica, shape)
    # A round often frees more slots than it waited for. With no prompts, room for them is free.
    most = 2 * usual if usual > 1 and shape.max_prompt_length == 1 else usual
    for group, size in _groups(slots, replica.profile.group_sizes or [most]):
        state = _start(replica, shape, state, {slot: requests[slot] for slot in group}, size)
    return state


def keeps_prompts(replica: Replica, shape: Shape, state: State) -> bool:
    """Keys and values would depend on any source too, and a state serves no shorter prompt."""
    is_reusable = not (replica.config.has_encoder or state.cache.states)
    return is_reusable and shape.max_prompt_length > SHORTEST_KEPT and replica.prompts.megabytes > 0


def prepare_for_prompts(replica: Replica, shape: Shape, state: State) -> None:
    """Begin to compile what `keep_prompts` and a later turn of a conversation will run."""
    own, slot, length = state.cache.own, np.int32(0), shape.max_prompt_length - 1
    programs.read_prompt.prepare(replica.flat, own, slot, length=length)
    programs.write_prompt.prepare(replica.flat, own, slot, _empty_prompt(own, length))


def keep_prompts(
    replica: Replica, shape: Shape, state: State, requests: Mapping[int, Request]
) -> None:
    """Remember what `admit` read for these slots: each prompt, but for its last token."""
    for slot, request in requests.items():
        if len(request.ids) > SHORTEST_KEPT:
            entries = programs.read_prompt(
                replica.flat, state.cache.own, np.int32(slot), length=shape.max_prompt_length - 1
            )
            replica.prompts.keep(request.ids[:-1], entries)


def group_size(replica: Replica, shape: Shape) -> int:
    """How many requests it pays to admit at once: several if they are short."""
    tokens = shape.max_source_length // 2 if replica.config.has_encoder else shape.max_prompt_length
    return max(min(shape.slots // 4, TOKENS_FOR_ONE_CORE // max(tokens, 1)), 1)


def packed_sources(
    replica: Replica, examples: Sequence[Example], shape: Shape
) -> Iterator[tuple[Tokens, list[packing.Place]]]:
    """The encoder's batches. Their sources are of similar length, so that little is padding."""
    rows = packing.assign_rows(replica, examples, _MOST_SOURCES_PER_ROW)
    sizes = replica.profile.group_sizes or [max(group_size(replica, shape) // 2, 1)]
    # Padded to a long row's length, a shared row would be read as a single source.
    long = sum(len(examples[row[0]]["source"]) > packing.LONGEST_SHARED_ROW for row in rows)
    for group, size in (*_groups(rows[:long], sizes), *_groups(rows[long:], sizes)):
        lengths = packing.padded_lengths(replica, examples, group, shape.max_source_length)
        batch, places = packing.pack(examples, group, size, lengths)
        yield batch.last, places


def plan_arrays(replica: Replica, shape: Shape, request: Request) -> Plan:
    return jax.tree.map(np.asarray, shape.plan(replica, request))


def _groups[T](items: list[T], sizes: Sequence[int]) -> Iterator[tuple[list[T], int]]:
    """Each size compiles a program. Only the last group may be smaller than its size."""
    while items:
        size = next((size for size in sizes if size <= len(items)), sizes[-1])
        yield items[:size], size
        items = items[size:]


def _store_sources(
    replica: Replica, state: State, sources: Tokens, places: list[packing.Place], slots: list[int]
) -> State:
    rows, length = sources.ids.shape
    is_shared = length <= packing.LONGEST_SHARED_ROW and len(state.search.done) > 1
    columns = np.full((3, rows * _MOST_SOURCES_PER_ROW if is_shared else rows), -1, np.int32)
    columns.T[: len(places)] = [(row, slots[index], at.start) for index, row, at in places]
    moves = programs.Moves(*columns[: 3 if is_shared else 2])
    encoded = programs.encode_sources(replica.flat, sources)
    memories = programs.store_memories(
        replica.flat, state.cache.memories, encoded, sources.present, moves
    )
    return state._replace(cache=state.cache._replace(memories=memories))


def _start(
    replica: Replica, shape: Shape, state: State, requests: Mapping[int, Request], size: int
) -> State:
    own, padding = list(requests.values()), size - len(requests)
    plans = [shape.plan(replica, request) for request in own]
    own, plans = own + own[:1] * padding, plans + plans[:1] * padding
    sources = np.full((size, state.search.source.shape[-1]), NO_TOKEN, np.int32)
    for row, request in zip(sources, own, strict=True):
        row[: len(request.ids)] = request.ids
    slots = np.array([*requests, *[-1] * padding], np.int32)
    known, chunk = None, 0
    if shape.max_prompt_length > SHORTEST_KEPT:
        known = np.zeros(size, np.int32)
        chunk = min(replica.profile.prompt_chunk, shape.max_prompt_length)
        for index, (slot, request) in enumerate(requests.items()):
            known[index], state = _recall(replica, shape, state, slot, request)
    return programs.start(
        replica.flat,
        state,
        programs.Moves(np.arange(size, dtype=np.int32), slots),
        jax.tree.map(lambda *numbers: np.array(numbers), *plans),
        sources,
        np.array([request.seed for request in own], np.uint32),
        np.array([request.number for request in own], np.int32),
        known,
        chunk=chunk,
    )


def _recall(
    replica: Replica, shape: Shape, state: State, slot: int, request: Request
) -> tuple[int, State]:
    """How many of the prompt's tokens were kept, and the state with them in the slot."""
    known, kept = replica.prompts.find(request.ids[:-1])
    if not known:
        return 0, state
    entries = _empty_prompt(state.cache.own, shape.max_prompt_length - 1)
    for whole, part in zip(*map(jax.tree.leaves, (entries, kept)), strict=True):
        whole[..., :known, :] = part[..., :known, :]
    own = programs.write_prompt(replica.flat, state.cache.own, np.int32(slot), entries)
    return known, state._replace(cache=state.cache._replace(own=own))


def _empty_prompt(own: Any, length: int) -> Any:
    return jax.tree.map(lambda x: np.zeros((1, *x.shape[1:-2], length, x.shape[-1]), x.dtype), own)
