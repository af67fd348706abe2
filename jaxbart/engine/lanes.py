"""Batches that run side by side on one CPU, each on its share of the cores.

Between its kernels, a program has work that only one thread can do. So cores that share one batch
often wait, and cores that each have their own do not. All lanes read one copy of the weights.
"""

import collections
import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from jaxbart.backends import jax_internals
from jaxbart.backends.cpu import limit_threads
from jaxbart.engine.background import in_background
from jaxbart.engine.weights import Replica

_unfinished = collections.Counter[int]()  # How many watched results each lane of the CPU owes.
_lock = threading.Lock()


class Lane(NamedTuple):
    """It runs its programs in order. An accelerator has only one."""

    replica: Replica
    number: int = 0

    @property
    def place(self) -> tuple[jax.Device, int]:
        return self.replica.device, self.number

    def launching(self) -> AbstractContextManager[None]:
        """Programs that are called in this block do not wait for those of other lanes."""
        return jax_internals.execution_stream_id(self.number)

    def watch(self, results: Any) -> Future[Any]:
        """Done when `results` are ready. Until then, other lanes leave this one its cores."""
        self._count(1)
        return in_background(self._wait, results)

    def _wait(self, results: Any) -> None:
        try:
            jax.block_until_ready(results)
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        if (cores := self.replica.profile.cores) > 1:
            with _lock:
                _unfinished[self.number] += change
                limit_threads(max(cores // max(len(+_unfinished), 1), 1))


def lanes_at_most(count: int, cores: int) -> int:
    """Lanes have equal numbers of threads, so 40 lanes would leave 24 of 64 cores idle."""
    return cores // -(-cores // max(count, 1))


def lanes_at_least(count: int, cores: int) -> int:
    """The most lanes that each have as many threads as `count` lanes would."""
    return cores // max(cores // count, 1)
