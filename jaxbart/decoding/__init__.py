"""Greedy decoding, sampling and beam search for any model that has a step function.

Nothing here imports Flax or a tokenizer. The names that need JAX are imported on first use, so that
the command line can read the options without waiting for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxbart.decoding.options import Options

if TYPE_CHECKING:
    from jaxbart.decoding.loop import Rows
    from jaxbart.decoding.processors import History
    from jaxbart.decoding.sequences import Sequences, generate
    from jaxbart.decoding.stateful import StatefulProcessor

__all__ = ["History", "Options", "Rows", "Sequences", "StatefulProcessor", "generate"]

_MODULES = {
    "History": "processors",
    "Rows": "loop",
    "Sequences": "sequences",
    "StatefulProcessor": "stateful",
    "generate": "sequences",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
