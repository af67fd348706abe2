"""Where a request's own Python work runs, such as tokenising, so that it holds up no other."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

request_bytes = contextvars.ContextVar("request_bytes", default=0)
# That work is linear in a request's size, and cannot be stopped once it has begun. So requests of
# at least these sizes have a thread each, and wait only for their like.
_BY_SIZE = {size: ThreadPoolExecutor(1, "large-requests") for size in (2**16, 2**12)}
_PATTERNS = ThreadPoolExecutor(1, "patterns")


async def in_thread[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """If the request's client leaves, work that has not begun is dropped."""
    executor = next((x for size, x in _BY_SIZE.items() if request_bytes.get() >= size), None)
    return await _run(executor, partial(function, *arguments, **keywords))


async def in_patterns_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    """Even a short schema or pattern may take seconds, so those too wait only for their like."""
    return await _run(_PATTERNS, partial(function, *arguments))


async def _run[T](executor: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
    in_context = partial(contextvars.copy_context().run, work)
    return await asyncio.get_running_loop().run_in_executor(executor, in_context)
