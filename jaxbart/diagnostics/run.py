"""Timing every combination of some settings."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import jax

from jaxbart.config import Config, Precision
from jaxbart.decoding import Options
from jaxbart.diagnostics import device, workloads
from jaxbart.diagnostics.report import Case, Measurement, Report
from jaxbart.diagnostics.subjects import Subject, subjects_of
from jaxbart.errors import JaxbartError, require, require_choice, require_integer
from jaxbart.model import Model
from jaxbart.storage import require_unused
from jaxbart.tasks.base.runtime import Runtime

if TYPE_CHECKING:
    from jaxbart.nn.models import Transformer

    type Benchable = str | os.PathLike[str] | Config | Transformer | Model
    type Build = Callable[[Config], Transformer] | None

_WORK = {
    "decoding": workloads.decoding,
    "one pass": workloads.one_pass,
    "training": workloads.training,
}
_LENGTH, _OUTPUT_LENGTH = 256, 32


def bench(
    model: "Benchable | Sequence[Benchable] | Mapping[str, Benchable]",
    *,
    module: "Build | Sequence[Build] | Mapping[str, Build]" = None,
    train: bool = False,
    batch_size: int | Sequence[int] = 1,
    num_beams: int | Sequence[int] | None = None,
    length: int | Sequence[int] | None = None,
    output_length: int | Sequence[int] | None = None,
    precision: Precision | Sequence[Precision] | None = None,
    rounds: int = 3,
    profile: str | os.PathLike[str] | None = None,
) -> Report:
    """Time models on random ids, for every combination of the settings that are lists.

    Args:
        model: a checkpoint's name or folder, a module or a `Model`; or a preset's name or a
            `Config`, which get random weights. Several, in a list or in a dictionary by name, are
            each compared with the first.
        module: a function that gets the model's `Config` and returns a module with your layers.
            It may be a list or a dictionary too, in which None stands for the stock layers.
        train: time a train step. Otherwise it is decoding, or one forward pass if the model
            cannot decode.
        batch_size: inputs at once on each device.
        num_beams: for decoding; by default 1.
        length: tokens in each input; by default 256, or half the maximum length if less. For
            frames it counts the encoder's positions, and is by default all of them.
        output_length: tokens to generate, or in a target; by default 32.
        precision: by default float32, or that of a `Model` which was loaded in another.
        rounds: timed runs of each case, of which the median counts.
        profile: a new folder, which gets a trace of one more run of each case.

    Examples:
        >>> report = bench(tiny, length=8, output_length=2, rounds=1)  # `print` it for a table.
        >>> [found.tokens_per_second > 0 for found in report.measurements]
        [True]
    """
    require(isinstance(train, bool), "train", train, "true or false")
    require_integer("rounds", rounds, 1)
    if profile is not None:
        require_unused(Path(profile))
    subjects = subjects_of(model, module)
    work = "training" if train else _inference_work(subjects)
    window = min(x.config.max_position_embeddings for x in subjects.values())
    lists = (batch_size, num_beams, length, output_length)
    plans = {  # Every setting is checked before anything is timed.
        name: (_precisions(x, precision, train), list(_sizes(x.config, window, work, *lists)))
        for name, x in subjects.items()
    }

    outcomes = []
    for name, (precisions, sizes) in plans.items():
        for each in precisions:
            runtime = subjects[name].load("float32" if train else each)
            for size in sizes:
                case = Case(each, *size, model=name if len(subjects) > 1 else None)
                outcomes.append(_measure(_WORK[work], runtime, case, rounds, profile))
            del runtime  # So that two copies of the weights are never held at once.

    # The limits come last, because their large arrays would count towards peak memory.
    bandwidth = device.bytes_per_second()
    used = dict.fromkeys(found.case.precision for found, *_ in outcomes)
    flops = {x: device.flops_per_second(x, train) for x in used}
    baselines = [found for found, *_ in outcomes[: len(outcomes) // len(subjects)]]
    measurements = [
        replace(
            found,
            relative_speed=found.tokens_per_second / first.tokens_per_second
            if len(subjects) > 1
            else None,
            bandwidth_share=read and read / bandwidth,
            arithmetic_share=computed and computed / flops[found.case.precision],
        )
        for (found, read, computed), first in zip(outcomes, itertools.cycle(baselines))
    ]
    return Report(
        device=device.device_name(),
        devices=jax.local_device_count(),
        work=work,
        bytes_per_second=bandwidth,
        flops_per_second=flops,
        measurements=measurements,
    )


def _inference_work(subjects: dict[str, Subject]) -> str:
    by_kind = {x.config.head == "language": name for name, x in subjects.items()}
    if len(by_kind) > 1:
        raise JaxbartError(
            f"{by_kind[True]} generates and {by_kind[False]} does not, so their speeds cannot be "
            "compared; time them one at a time."
        )
    return "decoding" if True in by_kind else "one pass"


def _measure(
    work: Callable[[Runtime, Case, int], workloads.Outcome],
    runtime: Runtime,
    case: Case,
    rounds: int,
    profile: str | os.PathLike[str] | None,
) -> tuple[Measurement, float | None, float | None]:
    measurement, run, read, computed = work(runtime, case, rounds)
    measurement = replace(measurement, peak_bytes=device.peak_bytes())
    if profile is not None:
        folder = Path(profile, re.sub(r"[^\w+]+", "-", str(case)).strip("-"))
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            jax.block_until_ready(run())
    return measurement, read, computed


def _precisions(subject: Subject, asked: Any, train: bool) -> list[Precision]:
    allowed: tuple[Precision, ...] = ("float32", "bfloat16") if train else get_args(Precision)
    if train and subject.precision != "float32":
        raise JaxbartError("Only float32 weights are trained; load the model in float32.")
    precisions = _listed("precision", asked, subject.precision)
    for name in precisions:
        require_choice("precision", name, allowed)
        if subject.precision not in ("float32", name):
            raise JaxbartError(
                f"These weights are in {subject.precision}; to time {name}, load them in float32."
            )
    return list(dict.fromkeys(precisions))


def _sizes(
    config: Config,
    shortest_window: int,
    work: str,
    batch_size: Any,
    num_beams: Any,
    length: Any,
    output_length: Any,
) -> Iterator[tuple[int, int | None, int, int | None]]:
    window, decodes = config.max_position_embeddings, work == "decoding"
    half, longest_input = max(shortest_window // 2, 1), config.first_stack.max_positions
    usual = longest_input if config.source_features else min(_LENGTH, half, longest_input)

    def numbers(name: str, asked: Any, default: int, highest: int, applies: bool = True) -> Any:
        if not applies:
            require(asked is None, f"For {work} with this model, {name}", asked, "left out")
            return [None]
        values = _listed(name, asked, default)
        for value in values:
            require_integer(name, value, 1, highest)
        return dict.fromkeys(map(int, values))

    has_output = decodes or len(config.sides) == 2
    for size in itertools.product(
        numbers("batch_size", batch_size, 1, 2**16),
        numbers("num_beams", num_beams, 1, 2**10, decodes),
        numbers("length", length, usual, longest_input),
        numbers("output_length", output_length, min(_OUTPUT_LENGTH, half), window, has_output),
    ):
        if decodes:
            options = Options(decoder_start_token_id=0, num_beams=size[1], max_new_tokens=size[3])
            options.check_fits(config.vocab_size, window, 0 if config.has_encoder else size[2])
        yield size


def _listed(name: str, asked: Any, default: Any) -> list[Any]:
    asked = asked.tolist() if hasattr(asked, "tolist") else asked
    values = (
        asked if isinstance(asked, list | tuple | range) else [default if asked is None else asked]
    )
    require(len(values) > 0, name, asked, "a value or a list of at least one")
    return list(values)
