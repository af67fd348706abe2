"""What a training run does: the keys of its TOML file, which are also its flags."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jaxbart.config import DROPOUTS, PRESETS, Config
from jaxbart.errors import (
    JaxbartError,
    is_integer,
    is_list_of,
    is_number,
    require,
    require_choice,
    suggestion,
)
from jaxbart.files.text import open_text

Task = Literal["seq2seq", "denoise", "classify", "span", "masked-lm", "causal-lm"]
NOISES = ("masking", "deletion", "infilling", "permutation", "rotation")
_MOST = 2**31 - 1


def _group(title: str, *, decides_result: bool = True) -> Any:
    def setting(default: Any, help: str, lowest: float = 0, highest: float = _MOST) -> Any:
        facts = {
            "help": help,
            "group": title,
            "range": (lowest, highest),
            "decides": decides_result,
        }
        if isinstance(default, dict):
            return field(default_factory=dict, metadata=facts)
        return field(default=default, metadata=facts)

    return setting


_model, _data, _optimiser = _group("Model"), _group("Data"), _group("Optimiser")
_saving, _machine = _group("Checkpoints"), _group("Where it runs", decides_result=False)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of `jaxbart train`; docs/training.md describes them."""

    task: Task = _model("seq2seq", "What to learn.")
    model: str | None = _model(None, "Fine-tune this Hub name or folder.")
    revision: str | None = _model(None, "Its branch, tag or commit on the Hub.")
    preset: str | None = _model(None, f"Start from random weights: {', '.join(PRESETS)}.")
    architecture: Mapping[str, Any] = _model({}, "Change a config field, as dropout=0.2.")
    lora_rank: int = _model(
        0, "Train low-rank adapters of this rank, and not the weights.", 0, 1024
    )
    lora_alpha: float = _model(16.0, "Adapters are scaled by this over their rank.", 1e-6)
    precision: Literal["float32", "bfloat16"] = _model(
        "float32", "Of products; weights stay float32."
    )

    train: Sequence[str] = _data((), "A file or folder to learn from; may be repeated.")
    valid: Sequence[str] = _data((), "A file or folder to measure on at each checkpoint.")
    source_field: str | None = _data(
        None, "The input; by default source, question for span, else text."
    )
    pair_field: str | None = _data(None, "A second input: for classify, or span's context.")
    target_field: str | None = _data(None, "What to predict; by default target, label or answers.")
    max_length: int | None = _data(None, "Tokens in an example; by default the model's window.", 8)
    long: Literal["error", "truncate", "skip"] = _data("error", "For an example over max_length.")
    noise: Sequence[str] = _data(("permutation", "infilling"), f"For denoise: {', '.join(NOISES)}.")
    noise_rate: float | None = _data(
        None, "Share of tokens to hide: 0.3, or 0.15 for masked-lm.", 0.001, 1
    )
    seed: int = _data(0, "For weights, order, noise and dropout.", 0, 2**31 - 1)

    steps: int = _optimiser(1000, "Updates in the whole run.", 1)
    batch_tokens: int = _optimiser(2048, "Tokens in an update, on the longer side.", 1, 2**26)
    accumulate: int = _optimiser(
        1, "Split each update into this many passes, to save memory.", 1, 4096
    )
    learning_rate: float | None = _optimiser(
        None, "At its peak; the default suits the model.", 1e-12
    )
    schedule: Literal["linear", "polynomial", "inverse-sqrt"] = _optimiser(
        "linear", "After warm-up."
    )
    warmup_steps: int | None = _optimiser(None, "By default a tenth of the steps, up to 4,000.")
    decay_power: float = _optimiser(2.0, "Of the polynomial schedule.", 0, 100)
    weight_decay: float = _optimiser(0.01, "AdamW's; biases and norms are spared.")
    adam_beta2: float = _optimiser(0.98, "AdamW's second decay rate.", 0, 0.999999)
    clip_norm: float = _optimiser(1.0, "The largest gradient norm; 0 is no limit.")
    label_smoothing: float = _optimiser(0.0, "Probability spread over all labels.", 0, 0.99)

    checkpoint_every: int = _saving(500, "Steps between checkpoints, which also validate.", 1)
    keep: int = _saving(3, "Keep this many of the latest, and the best.", 1)
    final: Literal["last", "best", "average"] = _saving("last", "Which weights become model/.")

    out: str | None = _machine(None, "The run's folder.")
    remat: bool = _machine(False, "Recompute activations, to save memory.")
    sharding: Literal["data", "full"] = _machine(
        "data", "Copy the state to each device, or split it."
    )
    coordinator: str | None = _machine(None, "HOST:PORT of process 0, for several processes.")
    processes: int = _machine(1, "How many processes train together.", 1)
    process_id: int = _machine(0, "Which of them this is.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, kind = getattr(self, setting.name), setting.type
            if get_origin(kind) is Sequence:
                value = (value,) if isinstance(value, str | Path) else value
                holds = is_list_of(value, lambda x: isinstance(x, str | Path))
                require(holds, setting.name, value, "a name or a list of names")
                value = tuple(map(str, value))
            elif value is not None or NoneType not in get_args(kind):
                value = str(value) if isinstance(value, Path) else value
                _check(setting.name, value, plain_type(kind), *setting.metadata["range"])
            object.__setattr__(self, setting.name, value)
        self._check_model()
        self._check_combinations()

    def _check_model(self) -> None:
        if (self.model is None) == (self.preset is None):
            raise JaxbartError(
                "Give either --model NAME to fine-tune, or --preset NAME to start from scratch."
            )
        if self.preset is not None:
            require_choice("preset", self.preset, PRESETS)
            if self.lora_rank or self.revision:
                raise JaxbartError("lora_rank and revision are for a --model; leave them out.")
        known = {x.name for x in fields(Config)} - {"head", "labels"}
        for name in self.architecture:
            if name not in known:
                raise JaxbartError(f"architecture has no field {name}.{suggestion(name, known)}")
            if self.model and name not in DROPOUTS:
                raise JaxbartError(f"A trained model's {name} is fixed; change it in a --preset.")

    def _check_combinations(self) -> None:
        if not self.train or not self.out:
            raise JaxbartError("Give --train FILE to learn from, and --out FOLDER for the run.")
        if "-" in (*self.train, *self.valid):
            raise JaxbartError("Training reads its data more than once; give a file, not -.")
        for noise in self.noise:
            require_choice("noise", noise, NOISES)
        if self.final == "best" and not self.valid:
            raise JaxbartError("final=best is judged on validation data; give --valid FILE.")
        if (self.warmup_steps or 0) > self.steps and self.schedule != "inverse-sqrt":
            raise JaxbartError(f"warmup_steps exceeds steps ({self.steps}); lower it.")
        if (self.processes > 1) != bool(self.coordinator) or self.process_id >= self.processes:
            raise JaxbartError(
                "Several processes each need --coordinator HOST:PORT, --processes N and a "
                "--process-id below N."
            )
        readers = {
            "pair_field": ("classify", "span"),
            "target_field": ("seq2seq", "classify", "span"),
            "noise": ("denoise",),
            "noise_rate": ("denoise", "masked-lm"),
        }
        for name, tasks in readers.items():
            if self.task not in tasks and getattr(self, name) != getattr(Recipe, name):
                raise JaxbartError(f"{name} is only for {' and '.join(tasks)}; leave it out.")


def read_recipe(path: str | None, overrides: Mapping[str, Any]) -> Recipe:
    """The TOML file at `path`, if there is one, under `overrides`."""
    stored: dict[str, Any] = {}
    if path is not None:
        with open_text(path) as file:
            try:
                stored = {k.replace("-", "_"): v for k, v in tomllib.loads(file.read()).items()}
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                raise JaxbartError(f"{path} is not valid TOML ({error}); fix it.") from None
    known = [setting.name for setting in fields(Recipe)]
    for name in stored.keys() - known:
        raise JaxbartError(f"{path} has the unknown setting {name}.{suggestion(name, known)}")
    merged = stored | dict(overrides)
    if isinstance(stored.get("architecture"), dict):
        merged["architecture"] = stored["architecture"] | overrides.get("architecture", {})
    return Recipe(**merged)


def plain_type(kind: Any) -> Any:
    """`X` for `X | None`."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def _check(name: str, value: Any, kind: Any, lowest: float, highest: float) -> None:
    if get_origin(kind) is Literal:
        require_choice(name, value, get_args(kind))
    elif kind in (int, float):
        holds = (is_integer if kind is int else is_number)(value) and lowest <= value <= highest
        require(
            holds, name, value, f"a {'whole ' * (kind is int)}number from {lowest} to {highest:,}"
        )
    else:
        expected = {str: "text", bool: "true or false"}.get(kind, "a table")
        require(isinstance(value, get_origin(kind) or kind), name, value, expected)
