"""`info`: what a model costs, without loading its weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxbart.cli.display import print_columns
from jaxbart.config import PRESETS, Precision


def info(
    model: Annotated[str, typer.Argument(help=f"A Hub name, a folder, or {', '.join(PRESETS)}.")],
    batch_size: Annotated[int, typer.Option("--batch-size", "--batch", help="Inputs at once.")] = 1,
    length: Annotated[int | None, typer.Option(help="Tokens read; by default the window.")] = None,
    target_length: Annotated[
        int | None, typer.Option(help="The decoder's; by default --length.")
    ] = None,
    num_beams: Annotated[int, typer.Option(help="For the decode step and the cache.")] = 1,
    precision: Annotated[Precision, typer.Option(help="Of the weights.")] = "float32",
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub.")
    ] = None,
    subfolder: Annotated[
        str | None, typer.Option(help="The folder inside it with the model.")
    ] = None,
    format: Annotated[Literal["text", "jsonl"], typer.Option(help="How to print.")] = "text",
) -> None:
    """Print a model's parameters, FLOPs, and memory for weights and cache."""
    from jaxbart.analysis.costs import estimate_costs
    from jaxbart.hub.checkpoint import read_config

    if model in PRESETS and not Path(model).is_dir():
        config = PRESETS[model]
    else:
        config = read_config(model, revision, subfolder=subfolder)
    length = config.max_position_embeddings if length is None else length
    target_length = length if target_length is None else target_length
    costs = estimate_costs(config, precision, batch_size, length, target_length, num_beams)
    if format == "jsonl":
        print(json.dumps(asdict(costs) | {"config": asdict(config)}))
        return

    rows = [
        ("model", model),
        ("width", f"{config.d_model:,}"),
        ("vocabulary", f"{config.vocab_size:,}"),
    ]
    for side, tokens in (("encoder", length), ("decoder", target_length)):
        if side in config.sides:
            shape = config.stack(side)
            load = f"{batch_size} x {tokens:,} tokens"
            rows.append((side, f"{shape.layers} layers, {shape.heads} heads; {load}"))
    rows += [("head", config.head), ("parameters", f"{costs.parameters:,}")]
    rows += [(f"weights, {precision}", _scaled(costs.weight_bytes, "B"))]
    rows += [("forward pass", _scaled(costs.forward_flops, "FLOPs"))]
    if costs.cache_bytes:
        rows += [("decode step", _scaled(costs.decode_step_flops, "FLOPs"))]
        rows += [("cache", _scaled(costs.cache_bytes, "B"))]
    print_columns(rows)


def _scaled(count: int, unit: str) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:,.2f} {' kMGTP'[power].strip()}{unit}"
