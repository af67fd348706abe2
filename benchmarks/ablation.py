"""What each technique adds to decoding speed, on random weights and on this machine's device.

python -m benchmarks.ablation
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import baselines
from benchmarks.plots import plot_bars
from benchmarks.random_models import (
    argument_parser,
    describe_device,
    random_replica,
    random_sources,
    warm_seconds,
)
from benchmarks.report import Table, report
from jaxbart import Config, decoding
from jaxbart.backends.cpu import NativeBackend, XlaCpuBackend
from jaxbart.engine.shapes import draft_length
from jaxbart.engine.weights import Replica
from jaxbart.functional import encode
from jaxbart.functional.params import Params

SOURCE_LENGTH, OUTPUT_LENGTH, COPIED_RUN = 512, 32, 3
MakeDecoder = Callable[..., baselines.Decoder]


def copy_in_runs(scores: Array, history: decoding.History) -> Array:
    """Random weights copy nothing, so make them: jump into the source, and follow it for a bit."""
    jumps = (history.length - 1) % COPIED_RUN == 0
    follows = jnp.roll(history.source, 1) == history.last(1)
    unused = ~jnp.isin(history.source, history.tokens)
    return scores.at[history.source].add(100.0 * jnp.where(jumps, unused, follows))


def stages(config: Config) -> Iterator[tuple[str, MakeDecoder, Replica, bool | None]]:
    """Each stage adds one technique to those before it."""
    fast = random_replica(config, "float32")
    has_kernels = isinstance(fast.backend, NativeBackend)
    plain = replace(fast, backend=XlaCpuBackend()) if has_kernels else fast
    yield "no cache", baselines.no_cache, plain, False
    yield "cache", partial(baselines.gathered_cache, shared=False), plain, False
    yield "shared cross K/V", partial(baselines.gathered_cache, shared=True), plain, False
    yield "ancestry mask", baselines.ancestry_mask, plain, False
    if has_kernels:
        yield "CPU kernels", baselines.ancestry_mask, fast, False
    yield "drafts", baselines.ancestry_mask, fast, True
    yield "int8", baselines.ancestry_mask, random_replica(config, "int8"), None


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


def ablate(config: Config, source_length: int, output_length: int) -> Table:
    source = jnp.asarray(random_sources(config, 1, source_length))
    table: Table = {"greedy": {}, "beam 4": {}}
    expected: dict[str, Array] = {}
    for stage, make, replica, drafts in stages(config):
        for name, beams in (("greedy", 1), ("beam 4", 4)):
            options = decoding.Options(
                decoder_start_token_id=2,
                num_beams=beams,
                max_new_tokens=output_length,
                logits_processor=[copy_in_runs],
            )
            seconds, tokens = warm_seconds(decoder_run(make, replica, options, drafts, source))
            if stage != "int8" and not np.array_equal(tokens, expected.setdefault(name, tokens)):
                raise RuntimeError(f"The stage {stage!r} changed the {name} output.")
            table[name][stage] = output_length / seconds
    return table


def main() -> None:
    preset = argument_parser(__doc__).parse_args().preset
    table = ablate(Config.preset(preset), SOURCE_LENGTH, OUTPUT_LENGTH)
    facts = {
        "device": describe_device(),
        "model": f"{preset}, random weights, made to copy runs of {COPIED_RUN} tokens",
        "figures": f"tokens/s for {OUTPUT_LENGTH} tokens from {SOURCE_LENGTH}, without the encoder",
    }
    report("ablation", facts, table)
    plot_bars("ablation", f"{preset} on {facts['device']}", table)


if __name__ == "__main__":
    main()
