"""`info`: what a model costs, without loading its weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxbart.cli.display import print_columns
from jaxbart.cli.flags import MODULE_HELP
from jaxbart.config import PRESETS, Precision
from jaxbart.hub.module_file import ModuleFunction


def info(
    model: Annotated[str, typer.Argument(help=f"A Hub name, a folder, or {', '.join(PRESETS)}.")],
    batch_size: Annotated[int, typer.Option("--batch-size", "--batch", help="Inputs at once.")] = 1,
    length: Annotated[int | None, typer.Option(help="Input tokens; by default the most.")] = None,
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
    module: Annotated[str | None, typer.Option(help=MODULE_HELP)] = None,
    format: Annotated[Literal["text", "jsonl"], typer.Option(help="How to print.")] = "text",
) -> None:
    """Print a model's parameters, FLOPs, and memory for weights and cache."""
    build = None if module is None else ModuleFunction.named(module)

    from jaxbart.analysis import costs as costing
    from jaxbart.hub.checkpoint import read_config
    from jaxbart.hub.modules import MODULE_FILE, holds_a_module, restore_module

    if model in PRESETS and not Path(model).is_dir():
        config = PRESETS[model]
    else:
        config = read_config(model, revision, subfolder=subfolder)
    is_saved_module, built = holds_a_module(model, subfolder), None
    if build:
        built = build(config)
        config = built.config
        if is_saved_module:  # This refuses a module that is not the saved one.
            restore_module(built, model, revision, subfolder)
    length = config.first_stack.max_positions if length is None else length
    longest_target = min(length, config.stack(config.sides[-1]).max_positions)
    target_length = longest_target if target_length is None else target_length
    sizes = (batch_size, length, target_length, num_beams)
    if built is not None:
        costs = costing.module_costs(built, precision, *sizes)
    elif is_saved_module:
        costing.check_sizes(config, *sizes)
        file = Path(model, subfolder or "", MODULE_FILE).expanduser()
        costs = costing.saved_module_costs(file, precision)
    else:
        costs = costing.estimate_costs(config, precision, *sizes)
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
    if config.head == "language":
        rows += [("decode step", _scaled(costs.decode_step_flops, "FLOPs"))]
        rows += [("cache", _scaled(costs.cache_bytes, "B"))]
    print_columns(rows)


def _scaled(count: int | None, unit: str) -> str:
    if count is None:
        return "unknown; it depends on the code of the layers, which --module names"
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:,.2f} {' kMGTP'[power].strip()}{unit}"
