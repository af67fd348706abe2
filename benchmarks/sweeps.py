"""Throughput as one size at a time changes, on random weights and on this machine's device.

python -m benchmarks.sweeps
"""

import functools
from dataclasses import replace
from typing import get_args

from benchmarks.plots import plot_lines
from benchmarks.random_models import (
    argument_parser,
    describe_device,
    random_replica,
    random_sources,
    warm_seconds,
)
from benchmarks.report import Table, report
from jaxbart.config import Config, Precision
from jaxbart.decoding import Options
from jaxbart.engine.scheduler import decode_all

SWEEPS = {
    "batch": [1, 2, 4, 8, 16],
    "beams": [1, 2, 4, 8],
    "source length": [64, 256, 512, 1024],
    "output length": [16, 32, 64, 128],
    "width": [256, 512, 768, 1024],
    "depth": [2, 4, 6, 12],
}
BASE = {"batch": 1, "beams": 4, "source length": 256, "output length": 32}
HEAD_WIDTH = 64

_latest_replica = functools.lru_cache(maxsize=1)(random_replica)


def resized(config: Config, width: int, depth: int) -> Config:
    heads = max(width // HEAD_WIDTH, 1)
    return replace(
        config,
        d_model=width,
        encoder_layers=depth,
        decoder_layers=depth,
        encoder_attention_heads=heads,
        decoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
        decoder_ffn_dim=4 * width,
    )


def tokens_per_second(preset: Config, precision: Precision, sizes: dict[str, int]) -> float:
    """From ids in to ids out, by the path that `Model.generate` takes."""
    config = resized(preset, sizes["width"], sizes["depth"])
    replicas = [_latest_replica(config, precision)]
    sources = random_sources(config, sizes["batch"], sizes["source length"]).tolist()
    options = Options(
        decoder_start_token_id=2, num_beams=sizes["beams"], max_new_tokens=sizes["output length"]
    )
    seconds, found = warm_seconds(
        lambda: list(
            decode_all(
                replicas,
                options,
                enumerate(sources),
                batch_size=sizes["batch"],
                seed=0,
                drafts=None,
            )
        )
    )
    return sum(int(sequences.lengths[0]) for sequences in found) / seconds


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--precisions", nargs="+", default=["float32", "int8"], choices=get_args(Precision)
    )
    arguments = parser.parse_args()
    preset = Config.preset(arguments.preset)
    base = BASE | {"width": preset.d_model, "depth": preset.decoder_layers}
    table: Table = {
        precision: {
            f"{name} {size}": tokens_per_second(preset, precision, base | {name: size})
            for name, sizes in SWEEPS.items()
            for size in sizes
        }
        for precision in arguments.precisions
    }
    facts = {"device": describe_device(), "unless varied": base, "figures": "tokens/s"}
    report("sweeps", facts, table)
    plot_lines("sweeps", f"{arguments.preset} on {facts['device']}", SWEEPS, table)


if __name__ == "__main__":
    main()
