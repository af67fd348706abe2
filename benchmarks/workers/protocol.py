"""A worker's side of the conversation: one JSON request per line, one JSON reply per line."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Output = dict[str, Any]
Summarize = Callable[[list[str], int, dict[str, Any]], list[Output]]


def peak_memory_bytes() -> int:
    """The largest resident size that this process has had."""
    status = Path("/proc/self/status")
    if status.exists():  # Linux's getrusage would count the parent's size at the fork.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def serve(
    load: Callable[..., Summarize], version: str, compile_seconds: Callable[[], float] = float
) -> None:
    """Load the engine that the command line describes, then answer until input ends."""
    summarize = load(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        request = json.loads(line)
        start, compiled = time.perf_counter(), compile_seconds()
        texts = request["texts"]  # With none, the request only waits for the loading.
        outputs = summarize(texts, request["batch_size"], request["options"]) if texts else []
        reply = {
            "outputs": outputs,
            "seconds": time.perf_counter() - start,
            "peak_memory_bytes": peak_memory_bytes(),
            "compile_seconds": compile_seconds() - compiled,
            "version": version,
        }
        print(json.dumps(reply), flush=True)
