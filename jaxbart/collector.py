"""Pause Python's garbage collector, which takes a tenth of importing JAX, and of tracing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 20_000


@contextmanager
def collector_paused(*, objects_last: bool) -> Iterator[None]:
    """With `objects_last`, as a module's do, they are not searched for cycles afterwards either."""
    if not gc.isenabled() or gc.get_freeze_count():  # The program manages the collector itself.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if objects_last and gc.get_count()[0] > _MANY_OBJECTS:
            gc.freeze()  # With `unfreeze`, this counts all objects as old.
            gc.unfreeze()
        gc.enable()
