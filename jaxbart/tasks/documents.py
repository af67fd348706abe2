"""Choose the task that a call to `generate` comes to."""

from typing import Any

from jaxbart.tasks.generation import Generation, Streaming
from jaxbart.tasks.runtime import Runtime


def generation_task(runtime: Runtime, **settings: Any) -> Generation:
    return Generation(runtime, **settings)


def streaming_task(runtime: Runtime, **settings: Any) -> Streaming:
    return Streaming(runtime, **settings)
