"""Keep a generous length limit from costing memory.

A cache is as large as the length limit allows, and most outputs end long before the model's limit.
So a request with no limit of its own, or one of many short sentences, is first decoded with a small
cache, and again with a larger one only if it outgrows that. Its options stay as they are, so its
result is that of a single attempt.
"""

import collections
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from jaxbart.decoding import Sequences
from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.requests import Request, Ticket
from jaxbart.tasks.base.runtime import Runtime

# The first attempt's length, with its start token, and how many times longer each further one is.
_FIRST_LENGTH, _GROWTH = 128, 4
_SHORT_SOURCE, _FIRST_LENGTH_IF_SHORT = 48, 64


def submit_in_stages(
    runtime: Runtime, requests: Sequence[Request], *, are_many: bool = False
) -> list[Ticket]:
    """As `Engine.submit_all`: the tickets are settled as the engine steps, and can be cancelled.

    Only if they `are_many` do short sources get a smaller cache, since that compiles a program.
    """
    tickets, by_length = list(map(Ticket, requests)), collections.defaultdict(list)
    for ticket in tickets:
        is_short = runtime.config.has_encoder and len(ticket.request.ids) <= _SHORT_SOURCE
        by_length[_FIRST_LENGTH_IF_SHORT if are_many and is_short else _FIRST_LENGTH].append(ticket)
    for length in sorted(by_length, reverse=True):
        _attempt(runtime, by_length[length], length)
    return tickets


def _attempt(runtime: Runtime, tickets: Sequence[Ticket], length: int) -> None:
    def settle_or_retry(ticket: Ticket, limit: int | None, attempt: Future[Sequences]) -> None:
        try:
            found = attempt.result()
            if limit and not found.lengths.any():
                _attempt(runtime, [ticket], (limit + 1) * _GROWTH)
            else:
                ticket.settle(found)
        except Exception as error:  # A callback's error would be lost, and its caller left waiting.
            ticket.settle(error)

    # The reference is weak, since in a cycle a request's frames would wait for a full collection.
    def cancel(reference: weakref.ref[Ticket], _: object) -> None:
        if attempt := reference():
            runtime.engine.cancel(attempt)

    requests = [_shortened(runtime, ticket.request, length) for ticket in tickets]
    for ticket, attempt in zip(tickets, runtime.engine.submit_all(requests), strict=True):
        attempt.add_done_callback(partial(settle_or_retry, ticket, attempt.request.give_up_after))
        ticket.add_done_callback(partial(cancel, weakref.ref(attempt)))


def _shortened(runtime: Runtime, request: Request, length: int) -> Request:
    """The request itself, unless a smaller cache is worth trying."""
    options = request.options
    prompt = len(options.prompt if runtime.config.has_encoder else request.ids)
    shortest, longest = (x.given(prompt) for x in (options.lower_bound, options.upper_bound))
    window = min(runtime.window, runtime.config.max_position_embeddings)
    is_generous = longest >= window or length == _FIRST_LENGTH_IF_SHORT
    whole_cache = max(longest, prompt + request.reserved_length)
    new_tokens = power_of_two_bucket(2 * (shortest - prompt), length, whole_cache) - 1
    is_worth_it = is_generous and prompt + new_tokens <= whole_cache // 2
    is_worth_it = is_worth_it and options.needed_tokens <= new_tokens // 2
    return replace(request, give_up_after=new_tokens) if is_worth_it else request
