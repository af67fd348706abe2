"""Compile bart-large's programs for an H100, with no GPU, and count their memory and traffic.

python -m benchmarks.h100 h100.txtpb

It needs jax[cuda13], and XLA's text description of the card. Nothing is run. cuDNN cannot compile
without a card, so its attention stays an opaque call, which is taken to read whole tiles of keys
up to the length that it is given, and to need no memory of its own.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.stages import Traced

from benchmarks import deviceless
from benchmarks.hlo import Instruction, Program
from benchmarks.report import Table, report
from jaxbart.backends.profile import ACCELERATOR
from jaxbart.config import Config
from jaxbart.decoding import Options

INPUTS, BEAMS, GROUP, TILE = 64, 4, 16, 128
STAYS_IN_L2 = 2**24  # An intermediate up to a third of the L2 cache need not reach memory.
TRAINING_ROWS, SOURCE_TO_TARGET = 16, 8
# A batch in mid-flight: sources of mixed lengths, each at another step of a 70-token summary.
SOURCE_LENGTHS = np.linspace(128, 1024, INPUTS).round()
CACHED_SLOTS = BEAMS * np.linspace(1, 70, INPUTS).round()
SUMMARIES = Options(
    decoder_start_token_id=2,
    eos_token_id=2,
    forced_bos_token_id=0,
    forced_eos_token_id=2,
    num_beams=BEAMS,
    no_repeat_ngram_size=3,
    min_length=56,
    max_length=142,
    length_penalty=2.0,
    early_stopping=True,
)
_CALL_NAME = "jax._src.cudnn.fused_attention_stablehlo.get_custom_call_name"
_ATTENTION = "opaque_attention"


def moved_by(program: Program, kernel: Instruction, is_decoding: bool, cached: int = 0) -> float:
    moved = program.moved_by(kernel, cached)
    if not (is_decoding and _ATTENTION in kernel.attributes):
        return moved
    key, value = kernel.operands[1:3]
    room = key.dimensions[1]
    lengths = SOURCE_LENGTHS if room == SOURCE_LENGTHS.max() else CACHED_SLOTS
    unread = 1 - np.minimum(np.ceil(lengths / TILE) * TILE, room).mean() / room
    return float(moved - unread * (key.bytes + value.bytes))


def least_bytes(name: str, config: Config) -> float | None:
    """Each weight, input and result once. For decoding, each key and value in use too."""
    weights = deviceless.weight_shapes(config, "bfloat16")
    memory = [layer["cross_attention"]["key_value"] for layer in weights["decoder"]["layers"]]
    states = 2 * GROUP * config.max_position_embeddings * config.d_model
    in_use = SOURCE_LENGTHS.sum() + CACHED_SLOTS.sum()
    decoder = _size([weights["decoder"]["layers"], weights["embedding"]]) - _size(memory)
    return {
        "encode": _size(weights["encoder"]) + 2 * states,
        "store memory": _size(memory[0]) + 3 * states,
        "decode": decoder + 2 * in_use * config.stack("decoder").cached_per_token,
    }.get(name)


def figures(name: str, traced: Traced, config: Config) -> dict[str, Any]:
    compiled = traced.lower().compile({"xla_gpu_mock_custom_calls": True})
    memory: Any = compiled.memory_analysis()
    program = Program(compiled.as_text() or "")
    kernels, passes = list(program.kernels()), ACCELERATOR.most_passes if name == "decode" else 1
    moved, past_cache = (
        sum(moved_by(program, kernel, name == "decode", cached) for kernel in kernels) / passes
        for cached in (0, STAYS_IN_L2)
    )
    least = least_bytes(name, config)
    return {
        "arguments, GB": memory.argument_size_in_bytes / 1e9,
        "temporaries, GB": memory.temp_size_in_bytes / 1e9,
        "the least a pass must move, GB": least and least / 1e9,
        "its kernels read and write, GB": moved / 1e9,
        "  over the least": least and moved / least,
        "without small intermediates, GB": past_cache / 1e9,
        "  over the least, too": least and past_cache / least,
        "kernels in a pass": len(kernels) // passes,
        "float32 products": program.float32_products(),
    }


def trace_all(config: Config, place: Any) -> dict[str, Traced]:
    programs = deviceless.inference_programs(config, "bfloat16", SUMMARIES, INPUTS, GROUP, place)
    small = replace(config, encoder_layers=2, decoder_layers=2, max_position_embeddings=4096)
    for suffix, rate in (("", 0.0), (" with attention dropout", 0.1)):
        for length in (1024, 2048):
            sizes = (TRAINING_ROWS, length, length // SOURCE_TO_TARGET)
            programs[f"train {length}{suffix}"] = deviceless.training_program(
                replace(small, attention_dropout=rate), "bfloat16", *sizes, place
            )
    return programs


def _size(weights: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(weights))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("description", type=Path, help="XLA's GpuTargetConfigProto, as text.")
    parser.add_argument("--layers", type=int, default=12, help="On each side, for inference.")
    parser.add_argument("--only", nargs="+", help='Programs, such as decode or "train 1024".')
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    [device] = topologies.get_topology_desc(
        platform="cuda", target_config=arguments.description.read_text(), topology="1x1x1"
    ).devices
    config = Config(encoder_layers=arguments.layers, decoder_layers=arguments.layers)
    with deviceless.as_if_on("gpu"), mock.patch(_CALL_NAME, return_value=_ATTENTION):
        programs = trace_all(
            config, jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
        )
        if unknown := set(arguments.only or ()) - programs.keys():
            parser.error(f"There is no program {unknown.pop()!r}; choose from {list(programs)}.")
        table: Table = {x: figures(x, programs[x], config) for x in arguments.only or programs}
    facts = {
        "figures": f"compiled by jax {jax.__version__} for {arguments.description.name}, not run",
        "inference": f"bart-large in bfloat16 with {arguments.layers} layers on each side",
        "decode": f"{INPUTS} inputs, {BEAMS} beams; the other programs take {GROUP} x 1,024 tokens",
        "train": f"2 + 2 layers, {TRAINING_ROWS} rows, targets 1/{SOURCE_TO_TARGET} as long",
    }
    report("h100", facts, table)


if __name__ == "__main__":
    main()
