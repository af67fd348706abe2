"""Threads for work that leaves Python free, such as compiling, or waiting for a device."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# A thread is started only when none is idle, so no work ever waits for other work.
_threads = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="jaxbart")


def in_background[T](work: Callable[..., T], *arguments: Any) -> Future[T]:
    try:
        return _threads.submit(work, *arguments)
    except RuntimeError:  # The main thread has ended, and Python gives other threads no helpers.
        (done := Future[T]()).set_result(work(*arguments))
        return done
