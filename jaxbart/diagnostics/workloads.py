"""The work that is timed: decoding, a forward pass or a train step, each as users run it."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxbart.analysis.costs import decode_step_weights, estimate_costs
from jaxbart.config import Config, Side
from jaxbart.decoding import Options
from jaxbart.diagnostics import device
from jaxbart.diagnostics.device import timed
from jaxbart.diagnostics.report import Case, Measurement
from jaxbart.engine import programs
from jaxbart.engine.admission import packed_sources
from jaxbart.engine.examples import Example, of_frames, pad_examples
from jaxbart.engine.packing import row_length
from jaxbart.engine.requests import Request
from jaxbart.engine.shapes import Shape
from jaxbart.engine.weights import Replica
from jaxbart.tasks.base.passes import hidden_states, run_passes
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.training.sharding import Placement
from jaxbart.training.step.update import train_step


class Outcome(NamedTuple):
    """A measurement without its shares, and one device's rates from which those follow."""

    measurement: Measurement
    run: Callable[[], Any]  # Does the work once more.
    bytes_per_second: float | None
    flops_per_second: float | None


def decoding(runtime: Runtime, case: Case, rounds: int) -> Outcome:
    """There is no EOS and no draft, so every output has its length and takes as many steps."""
    config, replicas, engine = runtime.config, runtime.replicas(), runtime.engine
    beams, steps = case.num_beams or 1, case.output_length or 1
    sources = _random_inputs(config, config.sides[0], case.batch_size * len(replicas), case.length)
    options = Options(decoder_start_token_id=0, num_beams=beams, max_new_tokens=steps)
    request = Request((), options, batch_size=case.batch_size, drafts=False, stream=True)
    name = "source" if config.has_encoder else "target"
    stages: list[tuple[float, float]] = []

    def run() -> None:
        for ids in (x[name] for x in sources):  # The engine would not read the same prompt again.
            ids[0] = (ids[0] + 1) % config.vocab_size
        requests = [replace(request, ids=x[name], frames=x.get("frames")) for x in sources]
        start = device.now()
        tickets = engine.submit_all(requests)
        while not all(ticket.tokens or ticket.done() for ticket in tickets):
            engine.step()
        first = device.now()
        for ticket in tickets:  # Streaming made the first round one step. The rest are as usual.
            ticket.request = replace(ticket.request, stream=False)
        for ticket in tickets:
            engine.wait(ticket)
        stages.append((first - start, device.now() - first))

    whole = timed(run, rounds)
    first, later = map(statistics.median, zip(*stages[1:], strict=True))
    step = later / (steps - 1) if steps > 1 else None
    encoder = flops = None
    if config.has_encoder:
        encoder = timed(partial(_encode, replicas[0], sources[: case.batch_size]), rounds).median
        alone = replace(config, decoder_layers=0, head="none")
        flops = (
            _forward_flops(alone, case.batch_size, case.length, 1) / encoder / replicas[0].shards
        )
    measurement = Measurement(
        case=case,
        tokens_per_second=len(sources) * steps / whole.median,
        first_token_seconds=first,
        encoder_seconds=encoder,
        step_seconds=step,
        compile_seconds=whole.compiling,
    )
    read = _step_bytes(replicas[0], case.batch_size, case.length, beams * steps / 2)
    return Outcome(measurement, run, step and read / step, flops)


def one_pass(runtime: Runtime, case: Case, rounds: int) -> Outcome:
    """What classifying and embedding do, up to the final hidden states."""
    config, replicas = runtime.config, runtime.replicas()
    examples = _examples(config, case, len(replicas))

    def run() -> Any:
        return list(run_passes(runtime, hidden_states, [examples], list, case.batch_size, np.max))

    timing, body = timed(run, rounds), replace(config, head="none", labels=())
    measurement = Measurement(
        case=case,
        tokens_per_second=_count_tokens(examples) / timing.median,
        step_seconds=timing.median,
        compile_seconds=timing.compiling,
    )
    flops = _forward_flops(body, case.batch_size, case.length, case.output_length)
    return Outcome(measurement, run, None, flops / replicas[0].shards / timing.median)


def training(runtime: Runtime, case: Case, rounds: int) -> Outcome:
    """With dropout, clipping and AdamW, on a copy of the weights."""
    config, placement = runtime.config, Placement(runtime.config)
    examples = _examples(config, case, placement.row_shares)
    lengths = {side: len(ids) for side, ids in examples[0].items() if side != "frames"}
    labelled = [x | {"labels": [0] * lengths[list(lengths)[-1]]} for x in examples]
    batch = placement.put_batch(pad_examples(labelled, len(examples), lengths), len(examples))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-5))
    state = placement.new_state(runtime.params, optimizer, seed=0)
    precision: Any = case.precision
    step = jax.jit(
        partial(train_step, config=config, optimizer=optimizer, precision=precision),
        out_shardings=(placement.of_state(state), placement.replicated),
        donate_argnums=0,
    )

    def run() -> Any:
        nonlocal state
        state, _ = step(state, batch)
        return state

    timing = timed(run, rounds)
    measurement = Measurement(
        case=case,
        tokens_per_second=_count_tokens(examples) / timing.median,
        step_seconds=timing.median,
        compile_seconds=timing.compiling,
    )
    # The gradient takes twice the arithmetic of the forward pass.
    flops = 3 * _forward_flops(config, case.batch_size, case.length, case.output_length)
    return Outcome(measurement, run, None, flops / timing.median)


def _random_inputs(config: Config, side: Side, count: int, length: int) -> list[Example]:
    random = np.random.default_rng(0)
    if side == "encoder" and config.source_features:
        shape = (count, length * config.frames_per_position, config.source_features)
        return [of_frames(config, frames) for frames in random.normal(size=shape)]
    rows: Any = random.integers(config.vocab_size, size=(count, length)).tolist()
    return [{"source" if side == "encoder" else "target": ids} for ids in rows]


def _examples(config: Config, case: Case, devices: int) -> list[Example]:
    lengths = {"encoder": case.length, "decoder": case.output_length or case.length}
    sides = [_random_inputs(config, x, case.batch_size * devices, lengths[x]) for x in config.sides]
    return [first | last for first, last in zip(sides[0], sides[-1], strict=True)]


def _count_tokens(examples: list[Example]) -> int:
    return sum(len(x.get(side, ())) for x in examples for side in ("source", "target"))


def _encode(replica: Replica, sources: list[Example]) -> list[jax.Array]:
    """In the groups and at the padded length that the engine uses."""
    shape = Shape(len(sources), 0, row_length(replica, len(sources[0]["source"])), 1, 1)
    batches = packed_sources(replica, sources, shape)
    return [programs.encode_sources(replica.flat, tokens) for tokens, _ in batches]


def _forward_flops(config: Config, batch: int, length: int, output_length: int | None) -> int:
    costs = estimate_costs(config, "float32", batch, length, output_length or length, beams=1)
    return costs.forward_flops or 0


def _step_bytes(replica: Replica, batch: int, length: int, generated: float) -> float:
    """What one device must read in a step: the weights, and the keys and values in use."""
    config, precision = replica.config, replica.model.precision
    own = 4 if precision == "float32" else 2
    is_int8 = precision == "int8" and replica.device.platform == "cpu" and config.has_encoder
    source = 1 if is_int8 else own
    cached = batch * config.stack("decoder").cached_per_token * (length * source + generated * own)
    weights = decode_step_weights(config) * jnp.dtype(replica.weight_type).itemsize
    return (weights + cached) / replica.shards
