"""The floor for start-up: a process that imports JAX and makes one array."""

from typing import Any

from benchmarks.workers.protocol import Output, Run, serve


def load(**_: Any) -> Run:
    import jax.numpy as jnp

    def run(*_: Any) -> list[Output]:
        return [{"vector": jnp.zeros(1).tolist()}]

    return run


if __name__ == "__main__":
    serve(load)
