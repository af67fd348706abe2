"""The engine: a queue of requests in front of the batches in each device's lanes."""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any, NamedTuple

from jaxbart.decoding import Sequences
from jaxbart.decoding.plan import make_plan
from jaxbart.engine import programs
from jaxbart.engine.batch import SlotBatch
from jaxbart.engine.lanes import Lane
from jaxbart.engine.requests import Request, Ticket
from jaxbart.engine.shapes import Shape, divide, kinds_of
from jaxbart.engine.weights import Replica, WeightStore

_PATIENCE = 8  # After waiting this many rounds, even an almost empty batch goes before a full one.


class _Line(NamedTuple):
    """What the requests in one queue have in common. They run on the weights as submitted."""

    kind: Hashable
    replicas: tuple[Replica, ...]


class Engine:
    """Requests join a running batch at its next round, and leave it when done or cancelled.

    It has no thread of its own. Any thread may call any method, and whichever calls `step` does
    the work of all.
    """

    def __init__(self, weights: WeightStore) -> None:
        self._weights, self._turn = weights, threading.Condition()
        self._is_stepping = False
        self._submitted: list[tuple[_Line, Ticket]] = []
        # Only the thread that is stepping touches these.
        self._queues: dict[_Line, list[Ticket]] = collections.defaultdict(list)
        self._batches: list[SlotBatch] = []
        self._compiled: dict[Hashable, set[Shape]] = collections.defaultdict(set)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle begins with no requests."""
        return Engine, (self._weights,)

    def submit(self, request: Request) -> Ticket:
        return self.submit_all([request])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[Ticket]:
        """They arrive together, and the longest begin first, so that the batch ends evenly."""
        replicas, tickets = tuple(self._weights.replicas()), list(map(Ticket, requests))
        in_order = sorted(tickets, key=lambda ticket: -len(ticket.request.ids))
        lines = [_Line(kind, replicas) for kind in kinds_of([x.request for x in in_order])]
        with self._turn:
            self._submitted += zip(lines, in_order, strict=True)
        return tickets

    def cancel(self, ticket: Ticket) -> None:
        """Free the request's slot, or its place in the queue."""
        ticket.cancel()

    def evict(self, request: Request) -> None:
        """Free the compiled programs that requests like this one run, as a server must."""
        programs.evict(make_plan(request.options))

    def step(self) -> bool:
        """Run one short round, or wait for the thread that is. False if there is nothing to do.

        A fault fails the tickets of the batch that it happened in, and no others.
        """
        with self._turn:
            if self._is_stepping:
                self._turn.wait()
                return True
            self._is_stepping = True
        try:
            return self._run_round()
        finally:
            with self._turn:
                self._is_stepping = False
                self._turn.notify_all()

    def wait(self, ticket: Ticket) -> Sequences:
        """Step until the request is done."""
        while not ticket.done():
            self.step()
        return ticket.result()

    def _run_round(self) -> bool:
        """It ends by launching, so that devices work while the caller reads results."""
        running = [batch for batch in self._batches if batch.is_running]
        for batch in _first_ready(running):
            self._guarded(batch, batch.collect)
        with self._turn:
            for line, ticket in self._submitted:
                self._queues[line].append(ticket)
            self._submitted = []
        for line in list(self._queues):
            self._assign(line)
        for batch in self._next_batches():
            self._guarded(batch, batch.launch)
        if len(now_running := [batch for batch in self._batches if batch.is_running]) > 1:
            for batch in now_running:
                batch.watch()
        self._close_idle_batches()
        return bool(running or self._queues) or any(batch.tickets for batch in self._batches)

    def _next_batches(self) -> list[SlotBatch]:
        """For each idle lane, its fullest batch: a step costs much the same when half empty.

        The others fill up meanwhile, and gain precedence as they wait.
        """
        busy = {batch.lane.place for batch in self._batches if batch.is_running}
        waiting = [x for x in self._batches if x.tickets and x.lane.place not in busy]
        waiting.sort(key=lambda batch: len(batch.tickets) / batch.limit + batch.waited / _PATIENCE)
        chosen = list({batch.lane.place: batch for batch in waiting}.values())
        for batch in waiting:
            batch.waited = 0 if batch in chosen else batch.waited + 1
        return chosen

    def _assign(self, line: _Line) -> None:
        queue = self._queues[line] = [x for x in self._queues[line] if not x.done()]
        try:
            if queue:
                self._fill_lanes(line, queue)
        except Exception as error:
            while queue:
                queue.pop(0).settle(error)
        if not queue:
            del self._queues[line]

    def _fill_lanes(self, line: _Line, queue: list[Ticket]) -> None:
        """Move the queue's first requests to slots in the least busy lanes, until one must wait."""
        load = collections.Counter[Lane]()
        for batch in self._batches:
            if batch.kind == line.kind and batch.replica in line.replicas:
                load[batch.lane] += len(batch.tickets)
        share = -(-(len(queue) + load.total()) // len(line.replicas))
        requests = [ticket.request for ticket in queue]
        count, shape = divide(line.replicas[0], requests, share, self._compiled[line.kind])
        lanes = [Lane(x, number) for number in range(count) for x in line.replicas]
        for request in requests:
            lane = min(lanes, key=load.__getitem__)
            on_device = sum(load[other] for other in load if other.replica is lane.replica)
            if request.batch_size and on_device >= request.batch_size:
                return
            busy = self._busy_batch_with_room(lane, line.kind, request)
            if busy is None and load[lane] >= shape.slots:
                return
            (busy or self._batch_of_shape(lane, line.kind, shape, request)).add(queue[0])
            del queue[0]
            load[lane] += 1

    def _busy_batch_with_room(
        self, lane: Lane, kind: Hashable, request: Request
    ) -> SlotBatch | None:
        """Only the largest that fits the request is refilled, so that the others come to an end."""
        busy = [x for x in self._batches if (x.lane, x.kind) == (lane, kind) and x.tickets]
        fitting = [x for x in busy if x.shape.fits(lane.replica, request)]
        largest = max(fitting, key=lambda batch: batch.limit, default=None)
        return largest if largest and largest.has_free_slot else None

    def _batch_of_shape(
        self, lane: Lane, kind: Hashable, shape: Shape, first: Request
    ) -> SlotBatch:
        """One with a free slot. Opening it closes the device's idle batches of other shapes."""

        def is_alike(batch: SlotBatch) -> bool:
            return (batch.replica, batch.kind, batch.shape) == (lane.replica, kind, shape)

        for batch in filter(is_alike, self._batches):
            if batch.lane == lane and batch.has_free_slot:
                return batch
        self._batches = [
            batch
            for batch in self._batches
            if batch.tickets or is_alike(batch) or batch.replica.device != lane.replica.device
        ]
        self._batches.append(SlotBatch(lane, kind, shape, first))
        self._compiled[kind].add(shape)
        return self._batches[-1]

    def _guarded(self, batch: SlotBatch, work: Callable[[], None]) -> None:
        """After any fault, the batch's donated state is gone."""
        try:
            work()
        except Exception as error:
            self._batches.remove(batch)
            for ticket in batch.tickets:
                ticket.settle(error)
        except BaseException:
            # This thread was interrupted, but other threads' requests can begin again.
            self._batches.remove(batch)
            self._queues[_Line(batch.kind, (batch.replica,))] += batch.tickets
            raise

    def _close_idle_batches(self) -> None:
        """One that has just emptied may be filled from the queue next."""
        if not self._queues:
            newest = {batch.lane.place: batch for batch in self._batches}.values()
            kept = [batch for batch in newest if batch.replica.profile.keeps_idle_batch]
            self._batches = [x for x in self._batches if x.tickets or x in kept]


def _first_ready(running: list[SlotBatch]) -> list[SlotBatch]:
    """A lane that is ready gets its next round without waiting for the others."""
    if len(running) <= 1:
        return running
    ready, _ = wait([batch.watch() for batch in running], return_when=FIRST_COMPLETED)
    return [batch for batch in running if batch.watch() in ready]
