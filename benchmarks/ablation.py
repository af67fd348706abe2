"""What each technique adds to decoding speed, on random weights and on this machine's device.

python -m benchmarks.ablation
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import baselines
from benchmarks.plots import plot_bars
from benchmarks.report import Table, report
from jaxbart import Config, decoding
from jaxbart.backends.cpu import NativeBackend, XlaCpuBackend
from jaxbart.benchmark.device import device_name, timed
from jaxbart.benchmark.subjects import random_runtime
from jaxbart.engine.shapes import draft_length
from jaxbart.engine.weights import Replica
from jaxbart.functional import encode
from jaxbart.functional.params import Params

SOURCE_LENGTH, OUTPUT_LENGTH, COPIED_RUN = 512, 32, 3
ROUNDS = 3
MakeDecoder = Callable[..., baselines.Decoder]


def copy_in_runs(scores: Array, history: decoding.History) -> Array:
    """Random weights copy nothing, so make them: jump into the source, and follow it for a bit."""
    jumps = (history.length - 1) % COPIED_RUN == 0
    follows = jnp.roll(history.source, 1) == history.last(1)
    unused = ~jnp.isin(history.source, history.tokens)
    return scores.at[history.source].add(100.0 * jnp.where(jumps, unused, follows))


def stages(config: Config) -> Iterator[tuple[str, MakeDecoder, Replica, bool | None]]:
    """Each stage adds one technique to those before it."""
    [fast] = random_runtime(config, "float32").replicas(1)
    has_kernels = isinstance(fast.backend, NativeBackend)
    plain = replace(fast, backend=XlaCpuBackend()) if has_kernels else fast
    yield "no cache", baselines.no_cache, plain, False
    yield "cache", partial(baselines.gathered_cache, shared=False), plain, False
    yield "shared cross K/V", partial(baselines.gathered_cache, shared=True), plain, False
    yield "ancestry mask", baselines.ancestry_mask, plain, False
    if has_kernels:
        yield "CPU kernels", baselines.ancestry_mask, fast, False
    yield "drafts", baselines.ancestry_mask, fast, True
    yield "int8", baselines.ancestry_mask, random_runtime(config, "int8").replicas(1)[0], None


def decoder_run(
    make: MakeDecoder,
    replica: Replica,
    options: decoding.Options,
    drafts: bool | None,
    source: Array,
) -> Callable[[], Array]:
    """A call that decodes `source`. The encoder has already run."""
    length = draft_length(replica, options.beams, drafts)

    @jax.jit
    def run(params: Params, encoded: Array, source: Array) -> Array:
        step, make_cache = make(params, replica.config, replica.backend, options, encoded)
        found = decoding.generate(step, make_cache, options, source=source, draft_length=length)
        return found.tokens

    encoded = jax.jit(encode, static_argnums=1)(replica.params, replica.config, source)
    return partial(run, replica.params, encoded, source)


def ablate(config: Config, source_length: int, output_length: int, beams: int) -> dict[str, float]:
    unique_ids = np.random.default_rng(0).permutation(config.vocab_size)
    source = jnp.asarray(unique_ids[None, :source_length])
    options = decoding.Options(
        decoder_start_token_id=2,
        num_beams=beams,
        max_new_tokens=output_length,
        logits_processor=[copy_in_runs],
    )
    rates, expected = {}, None
    for stage, make, replica, drafts in stages(config):
        run = decoder_run(make, replica, options, drafts, source)
        rates[stage], tokens = output_length / timed(run, ROUNDS).median, run()
        expected = tokens if expected is None else expected
        if stage != "int8" and not np.array_equal(tokens, expected):
            raise RuntimeError(f"The stage {stage!r} changed the output.")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="bart-base", choices=["bart-base", "bart-large"])
    preset = parser.parse_args().preset
    table: Table = {
        name: ablate(Config.preset(preset), SOURCE_LENGTH, OUTPUT_LENGTH, beams)
        for name, beams in (("greedy", 1), ("beam 4", 4))
    }
    facts = {
        "device": device_name(),
        "model": f"{preset}, random weights, made to copy runs of {COPIED_RUN} tokens",
        "figures": f"tokens/s for {OUTPUT_LENGTH} tokens from {SOURCE_LENGTH}, without the encoder",
    }
    report("ablation", facts, table)
    plot_bars("ablation", f"{preset} on {facts['device']}", table)


if __name__ == "__main__":
    main()
