"""BART and the Transformer in JAX.

model = jaxbart.load("facebook/bart-large-cnn")
[result] = model.summarize([article])
"""

import importlib
import time
from typing import TYPE_CHECKING, Any

from jaxbart.collector import collector_paused
from jaxbart.config import Config
from jaxbart.errors import JaxbartError, TruncationWarning

if TYPE_CHECKING:
    from jaxbart import decoding, functional, nn, training
    from jaxbart.analysis.evaluate import evaluate
    from jaxbart.diagnostics.run import bench
    from jaxbart.engine.tokens import generate_tokens
    from jaxbart.loading import load
    from jaxbart.model import Model, from_config, from_module
    from jaxbart.tasks.generating.results import Result

__version__ = "0.1.0"
_IMPORTED_AT = time.time_ns()  # A file that changed since may differ from the code that runs.
__all__ = [
    "Config",
    "JaxbartError",
    "Model",
    "Result",
    "TruncationWarning",
    "bench",
    "decoding",
    "evaluate",
    "from_config",
    "from_module",
    "functional",
    "generate_tokens",
    "load",
    "nn",
    "training",
]

# Imported on first use, so that `--help` is instant and the blocks bring in no Flax.
_HOMES = {
    "Model": "model",
    "bench": "diagnostics.run",
    "evaluate": "analysis.evaluate",
    "load": "loading",
    "from_config": "model",
    "from_module": "model",
    "Result": "tasks.generating.results",
    "generate_tokens": "engine.tokens",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxbart' has no attribute {name!r}")
    with collector_paused(objects_last=True):
        module = importlib.import_module(f"jaxbart.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module
