"""Which requests can share a batch, and how large to make it. Each shape is a compiled program."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxbart.decoding import Options
from jaxbart.decoding.plan import Plan, make_plan
from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.lanes import lanes_at_least, lanes_at_most
from jaxbart.engine.packing import LONGEST_SHARED_ROW
from jaxbart.engine.requests import Request
from jaxbart.engine.weights import Replica
from jaxbart.host import require_memory, usable_memory

_SHORTEST_PROMPT = 32
_USUAL_SOURCE = 1024
# Beyond these, spare slots would cost more memory than a compilation is worth.
_MOST_ROWS_WITH_SPARE_SLOTS = 64
_MOST_SLOTS_PER_REQUEST = 4
_FEWEST_ROWS_PER_LANE = 32  # Each lane reads all the weights in each step, however few its rows.
_SHARE_OF_MEMORY = 0.25  # More cores get more caches, but only up to this.


class Shape(NamedTuple):
    slots: int
    draft_length: int
    max_source_length: int
    max_prompt_length: int
    max_output_length: int

    def plan(self, replica: Replica, request: Request) -> Plan:
        return make_plan(
            request.options,
            self.draft_length,
            prompt=prompt_of(replica, request),
            max_prompt_length=self.max_prompt_length,
            max_output_length=self.max_output_length,
            give_up_after=request.give_up_after,
        )

    def fits(self, replica: Replica, request: Request) -> bool:
        return (
            _source_length(replica, request) <= self.max_source_length
            and len(prompt_of(replica, request)) <= self.max_prompt_length
            and _output_length(request) <= self.max_output_length
        )


def kinds_of(requests: Sequence[Request]) -> list[Hashable]:
    """Requests of one kind can share a batch. They may differ in any option that is a number."""
    distinct = {id(request.options): request.options for request in requests}
    searches = {key: _kind_of_search(options) for key, options in distinct.items()}
    return [
        (searches[id(x.options)], x.batch_size, x.drafts, x.fixed_shape, x.longest_input)
        for x in requests
    ]


def _kind_of_search(options: Options) -> Hashable:
    numbers, structure = jax.tree.flatten(replace(make_plan(options, prompt=[0]), capacity=0))
    return structure, tuple((np.shape(x), np.result_type(x).kind) for x in numbers)


def prompt_of(replica: Replica, request: Request) -> Sequence[int]:
    return request.options.prompt if replica.config.has_encoder else request.ids


class Division(NamedTuple):
    """How one device decodes a queue: in this many lanes, each with a batch of this shape."""

    lanes: int
    shape: Shape


def divide(
    replica: Replica, requests: Sequence[Request], wanted: int, compiled: Collection[Shape]
) -> Division:
    """For any of `requests`, `wanted` at a time; if it can, in a shape that is `compiled`."""
    first, shape = requests[0], _one_slot(replica, requests)
    most_lanes, most_slots = _limits(replica, shape, first)
    share = min(most_slots, 2 * _fewest_in_lane(replica, first))  # More would fill two lanes.
    lanes = min(lanes_at_least(-(-wanted // share), replica.profile.cores), most_lanes)
    slots = _slots(replica, first, -(-wanted // lanes), most_slots)
    shape = shape._replace(
        slots=slots,
        draft_length=draft_length(replica, first.options.beams * slots, first.drafts),
        max_output_length=shape.plan(replica, first).max_output_length,
    )
    if not first.fixed_shape:
        shape = _sharing_a_program(replica, shape, compiled)
    needed = lanes * shape.slots * _bytes_per_slot(replica, shape, first)
    remedy = "lower batch_size, num_beams or the maximum length"
    require_memory(needed, replica.device, "This batch", remedy)
    return Division(lanes, shape)


def _one_slot(replica: Replica, requests: Sequence[Request]) -> Shape:
    """The lengths that fit all of `requests`."""
    first, window = requests[0], replica.config.first_stack.max_positions
    longest_input = max(len(request.ids) for request in requests)
    if first.fixed_shape:
        length = max(min(first.longest_input or window, window), longest_input)
    else:
        smallest = LONGEST_SHARED_ROW if replica.config.has_encoder else _SHORTEST_PROMPT
        length = power_of_two_bucket(longest_input, smallest, window)
    lengths = (0, length)
    if replica.config.has_encoder:
        lengths = (length, max(len(request.options.prompt) for request in requests))
    return Shape(1, 0, *lengths, max(map(_output_length, requests)))


def _limits(replica: Replica, shape: Shape, request: Request) -> tuple[int, int]:
    """The most lanes, and the most slots in each."""
    profile, slots = replica.profile, request.batch_size
    if slots is None:
        slots = _default_size(replica, shape, request)
        if profile.default_batches > 1:
            memory = _SHARE_OF_MEMORY * usable_memory()
            fitting = int(memory // (slots * _bytes_per_slot(replica, shape, request)))
            slots *= min(profile.default_batches, max(fitting, 1))
    lanes = lanes_at_most(slots // _fewest_in_lane(replica, request), profile.cores)
    return lanes, slots // lanes


def _fewest_in_lane(replica: Replica, request: Request) -> int:
    return max(_FEWEST_ROWS_PER_LANE // request.options.beams, replica.profile.fewest_slots)


def draft_length(replica: Replica, rows: int, drafts: bool | None) -> int:
    """How many copied tokens each step checks. By default, only as many as come nearly free."""
    spare = replica.profile.free_rows // rows - 1
    if drafts is None:
        # Without the kernels, unused draft rows cost as much as used ones.
        drafts = replica.profile.skips_padding and spare > 0
    return max(1, spare) if drafts else 0


def _default_size(replica: Replica, shape: Shape, request: Request) -> int:
    """Many short inputs, or a few long ones."""
    profile, size = replica.profile, replica.profile.batch_size
    most = min(
        profile.most_rows * min(profile.cores, 2) // request.options.beams,
        profile.cache_bytes // _bytes_per_slot(replica, shape, request),
    )
    while size > max(most, profile.fewest_slots):
        size //= 2
    return size


def _slots(replica: Replica, request: Request, wanted: int, most: int) -> int:
    if request.fixed_shape:
        return most
    slots, fewest = power_of_two_bucket(wanted, 1, most), replica.profile.fewest_slots
    is_light = fewest * request.options.beams <= _MOST_ROWS_WITH_SPARE_SLOTS
    # One input keeps a program of its own, where drafts make it much faster.
    has_spare = slots > 1 and is_light and replica.profile.skips_padding
    return max(slots, fewest) if has_spare else slots


def _sharing_a_program(replica: Replica, shape: Shape, compiled: Collection[Shape]) -> Shape:
    """A larger shape, where unused slots and keys cost so little that it beats compiling."""
    is_small = shape.slots <= replica.profile.fewest_slots
    if replica.profile.skips_padding and is_small and replica.config.has_encoder:
        usual = min(_USUAL_SOURCE, replica.config.stack("encoder").max_positions)
        shape = shape._replace(max_source_length=max(shape.max_source_length, usual))
    most = _MOST_SLOTS_PER_REQUEST * shape.slots if shape.slots > 1 else 1
    larger = (x for x in compiled if x[1:] == shape[1:] and shape.slots <= x.slots <= most)
    return min(larger, default=shape)


def _source_length(replica: Replica, request: Request) -> int:
    return len(request.ids) if replica.config.has_encoder else 0


def _output_length(request: Request) -> int:
    allowed = request.options.longest - len(request.options.prompt)
    return request.give_up_after or max(request.reserved_length, allowed)


def _bytes_per_slot(replica: Replica, shape: Shape, request: Request) -> int:
    """What its caches, logits and automata take on one device."""
    config, itemsize = replica.config, 4 if replica.model.precision == "float32" else 2
    plan = shape.plan(replica, request)
    cached = (
        (plan.slots + shape.max_source_length) * config.stack("decoder").cached_per_token * itemsize
    )
    automata = sum(automaton.nbytes for automaton in request.options.automata)
    return cached // replica.shards + plan.beams * plan.depth * config.vocab_size * 4 + automata
