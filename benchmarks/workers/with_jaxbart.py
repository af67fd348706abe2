"""Summaries by jaxbart."""

import warnings
from typing import Any

import jax

import jaxbart
from benchmarks.workers.protocol import Output, Summarize, serve
from jaxbart.config import Precision
from jaxbart.hub.checkpoint import read_checkpoint
from jaxbart.tasks.runtime import Runtime

_COMPILE_EVENTS = ("jaxpr_trace_duration", "to_mlir_module_duration", "backend_compile_duration")
_compiling: list[tuple[float, float]] = []


def note_span(event: str, start_time: float, end_time: float, **_: Any) -> None:
    if event.endswith(_COMPILE_EVENTS):
        # Traces nest, and an outer one ends last.
        _compiling[:] = [*(x for x in _compiling if x[0] < start_time), (start_time, end_time)]


def load(model: str, precision: Precision, threads: int, wide: bool = False) -> Summarize:
    del threads  # XLA takes every core that the process may use, which is what the peers get.
    warnings.simplefilter("ignore", jaxbart.TruncationWarning)
    if wide:  # As a checkpoint is loaded whose weights do not fit float16.
        loaded = jaxbart.Model(Runtime(read_checkpoint(model, precision=precision, compact=False)))
    else:
        loaded = jaxbart.load(model, precision=precision)

    def summarize(texts: list[str], batch_size: int, options: dict[str, Any]) -> list[Output]:
        if loaded.config.labels:
            labels = [x.label for x in loaded.classify(texts, batch_size=batch_size)]
            return [{"tokens": [loaded.config.labels.index(x)], "text": x} for x in labels]
        results = loaded.generate(texts, batch_size=batch_size, long="truncate", **options)
        return [{"tokens": result.tokens, "text": result.text} for result in results]

    return summarize


if __name__ == "__main__":
    jax.monitoring.register_event_time_span_listener(note_span)
    serve(load, jaxbart.__version__, lambda: sum(end - start for start, end in _compiling))
