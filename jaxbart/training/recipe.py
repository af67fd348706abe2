"""What a training run does: the keys of its TOML file, which are also its flags."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jaxbart.config import DROPOUTS, PRESETS, Config
from jaxbart.errors import (
    JaxbartError,
    blamed_on,
    is_integer,
    is_list_of,
    is_number,
    require,
    require_choice,
    suggestion,
)
from jaxbart.files.formats import is_named_as_text
from jaxbart.files.rows import InputFormat

_MOST = 2**31 - 1


def group(title: str, *, decides_result: bool = True) -> Any:
    """A function that declares settings, which `--help` shows under `title`."""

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


def plain_type(kind: Any) -> Any:
    """`X` for `X | None`."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def checked(setting: Field[Any], value: Any) -> Any:
    """The value as a recipe holds it: paths as text, and lists as tuples."""
    name, kind = setting.name, plain_type(setting.type)
    if value is None and NoneType in get_args(setting.type):
        return None
    if callable(value) and name in ("objective", "reward"):
        return value
    value = str(value) if isinstance(value, Path) else value
    if get_origin(kind) is Sequence:
        value = (value,) if isinstance(value, str) else value
        holds = is_list_of(value, lambda x: isinstance(x, str | Path))
        require(holds, name, value, "a name or a list of names")
        return tuple(map(str, value))
    if get_origin(kind) is Literal:
        require_choice(name, value, get_args(kind))
    elif kind in (int, float):
        lowest, highest = setting.metadata["range"]
        holds = (is_integer if kind is int else is_number)(value) and lowest <= value <= highest
        expected = f"a {'whole ' * (kind is int)}number from {lowest} to {highest:,}"
        require(holds, name, value, expected)
    else:
        expected = {str: "text", bool: "true or false"}.get(kind, "a table")
        require(isinstance(value, get_origin(kind) or kind), name, value, expected)
    return value


TaskKind = Literal[
    "seq2seq", "denoise", "classify", "regress", "tag", "span", "masked-lm", "causal-lm", "embed",
    "chat", "preference", "reward", "transcribe",
]  # fmt: skip
Metric = Literal["loss", "rouge", "bleu", "accuracy", "f1", "mrr", "reward", "wer", "custom_loss"]
WRITING_TASKS: tuple[TaskKind, ...] = ("seq2seq", "chat", "preference", "reward")
BUILT_IN_REWARDS = ("rouge", "bleu")
BART_NOISES = ("masking", "deletion", "infilling", "permutation", "rotation")
SPAN_CORRUPTION = "span-corruption"
NOISES = (*BART_NOISES, SPAN_CORRUPTION)

_OF_TEXT_ALONE = ("denoise", "masked-lm", "causal-lm")

# Settings, and single values of settings, that only some tasks read.
_TASKS_THAT_READ: dict[str, tuple[TaskKind, ...]] = {
    "pair_field": ("classify", "regress", "span", "preference"),
    "target_field": (*WRITING_TASKS, "classify", "regress", "tag", "span", "embed", "transcribe"),
    "embed_temperature": ("embed",),
    "source_prefix": WRITING_TASKS,
    "target_language": WRITING_TASKS,
    "beta": ("preference", "reward"),
    **dict.fromkeys(("reward", "num_generations", "temperature", "metric=reward"), ("reward",)),
    "max_new_tokens": ("chat", "preference", "reward"),
    "noise": ("denoise",),
    "noise_rate": ("denoise", "masked-lm"),
    "teacher": ("seq2seq", "denoise", "classify", "tag", "masked-lm", "causal-lm"),
    "distill=outputs": ("seq2seq",),
    "metric=rouge": WRITING_TASKS,
    "metric=bleu": WRITING_TASKS,
    "metric=f1": (*WRITING_TASKS, "classify", "tag", "span"),
    "metric=wer": (*WRITING_TASKS, "transcribe"),
    "metric=mrr": ("embed",),
}
# What each part of a mixture may set for itself, beside its weight.
PART_SETTINGS = (
    *("train", "valid", "input_format", "encoding", "lines", "max_length", "long"),
    *("source_field", "pair_field", "target_field", "source_prefix", "task", "noise", "noise_rate"),
)

_model, _teacher, _data = group("Model"), group("Distillation"), group("Data")
_optimizer, _saving, _post = group("Optimizer"), group("Checkpoints"), group("Post-training")
_machine = group("Where it runs", decides_result=False)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training run: the flags of `jaxbart train`, as keyword arguments.

    [Training](../training.md) describes them, and `jaxbart train --help` lists them all.

    Examples:
        >>> recipe = Recipe(model="google-t5/t5-small", train="pairs.jsonl", lora_rank=8, out="run")
        >>> recipe.task, recipe.steps
        ('seq2seq', 1000)
    """

    task: TaskKind = _model("seq2seq", "What to learn.")
    objective: str | type | None = _model(None, "Your own task, as FILE.py:CLASS.")
    model: str | None = _model(None, "Fine-tune this Hub name or folder.")
    revision: str | None = _model(None, "Its branch, tag or commit on the Hub.")
    preset: str | None = _model(None, f"Start from random weights: {', '.join(PRESETS)}.")
    architecture: Mapping[str, Any] = _model({}, "Change a config field, as dropout=0.2.")
    keep_layers: Mapping[str, Any] = _model({}, "Keep only these, as decoder=0,6,11.")
    add_tokens: Sequence[str] = _model((), "Add this to the vocabulary; may be repeated.")
    freeze: Sequence[str] = _model((), "Leave the weights that match, as encoder or '*.bias'.")
    lora_rank: int = _model(
        0, "Train low-rank adapters of this rank, and not the weights.", 0, 1024
    )
    lora_alpha: float = _model(16.0, "Adapters are scaled by this over their rank.", 1e-6)
    precision: Literal["float32", "bfloat16"] = _model(
        "float32", "Of matrix multiplications; weights stay float32."
    )

    teacher: str | None = _teacher(None, "Learn from this Hub name or folder.")
    distill: Literal["logits", "outputs"] = _teacher(
        "logits", "Match its probabilities, or take the texts that it generates as targets."
    )
    teacher_weight: float = _teacher(0.5, "The share of the loss that is on its logits.", 0, 1)
    teacher_temperature: float = _teacher(2.0, "Divides both models' logits.", 0.01, 100)

    reward: str | Callable[..., Any] | None = _post(None, "rouge, bleu or FILE.py:FUNCTION.")
    beta: float | None = _post(
        None, "How near to stay to the first model: 0.1 for preference, 0 for reward.", 0, 1000
    )
    num_generations: int = _post(8, "Answers that are sampled for each prompt.", 2, 1024)
    temperature: float = _post(1.0, "Of those samples.", 0.01, 100)
    max_new_tokens: int | None = _post(None, "In an answer; by default 128 in a sample.", 1)

    train: Sequence[str] = _data((), "A file or folder to learn from; may be repeated.")
    valid: Sequence[str] = _data((), "A file or folder to measure on at each checkpoint.")
    mixture: Mapping[str, Any] = _data(
        {}, "Named data sets in place of train and valid, as de.train=a.csv and de.weight=2."
    )
    input_format: InputFormat | None = _data(None, "Read the files as this, whatever their names.")
    encoding: str | None = _data(None, "Of the files, as cp1251; by default UTF-8.")
    lines: bool = _data(False, "Each line of the files is a text of its own.")
    source_field: str | None = _data(
        None, "The input; by default source, question for span, else text."
    )
    pair_field: str | None = _data(None, "For classify, span's context, or the rejected answer.")
    target_field: str | None = _data(None, "What to predict; by default target, label or answers.")
    source_prefix: str = _data("", "Put this before each source, as 'summarize: '.")
    source_language: str | None = _data(None, "For a multilingual model, as en_XX.")
    target_language: str | None = _data(None, "The same; the trained model then writes it.")
    special_tokens: bool = _data(False, "Read the likes of </s> in the data as tokens, not text.")
    max_length: int | None = _data(None, "Tokens in an example; by default the model's maximum.", 8)
    long: Literal["error", "truncate", "skip"] = _data("error", "For an example over max_length.")
    noise: Sequence[str] = _data(("permutation", "infilling"), f"For denoise: {', '.join(NOISES)}.")
    noise_rate: float | None = _data(
        None, "Share of tokens to hide: 0.3, or 0.15 for masked-lm and span-corruption.", 0.001, 1
    )
    seed: int = _data(0, "For weights, order, noise and dropout.", 0, 2**31 - 1)

    optimizer: Literal["adamw", "adafactor", "muon"] = _optimizer(
        "adamw", "Muon updates the layers' matrices, and leaves the other weights to AdamW."
    )
    steps: int = _optimizer(1000, "Updates in the whole run.", 1)
    epochs: float | None = _optimizer(None, "Passes over the data, in place of steps.", 1e-6)
    batch_tokens: int = _optimizer(
        2048, "Tokens in an update, of the sources or the targets.", 1, 2**26
    )
    accumulate: int = _optimizer(
        1, "Split each update into this many micro-batches, to save memory.", 1, 4096
    )
    learning_rate: float | None = _optimizer(
        None, "At its peak; the default suits the model.", 1e-12
    )
    schedule: Literal["linear", "polynomial", "inverse-sqrt"] = _optimizer(
        "linear", "After warm-up."
    )
    warmup_steps: int | None = _optimizer(None, "By default a tenth of the steps, up to 4,000.")
    decay_power: float = _optimizer(2.0, "Of the polynomial schedule.", 0, 100)
    weight_decay: float = _optimizer(0.01, "Biases and norms do not decay.")
    adam_beta2: float = _optimizer(0.98, "AdamW's second decay rate.", 0, 0.999999)
    clip_norm: float = _optimizer(1.0, "The largest gradient norm; 0 is no limit.")
    label_smoothing: float = _optimizer(0.0, "Probability spread over all labels.", 0, 0.99)
    embed_temperature: float = _optimizer(0.05, "Divides embed's cosine similarities.", 1e-3, 100)

    checkpoint_every: int = _saving(500, "Steps between checkpoints, which also validate.", 1)
    metric: Metric = _saving("loss", "What makes a checkpoint the best, on the validation data.")
    patience: int = _saving(0, "Stop after this many checkpoints with no new best; 0 is never.")
    keep: int = _saving(3, "Keep this many of the latest, and the best.", 1)
    final: Literal["last", "best", "average"] = _saving("last", "Which weights become model/.")

    out: str | None = _machine(None, "The run's folder.")
    remat: bool = _machine(False, "Recompute activations, to save memory.")
    profile: bool = _machine(False, "Trace a few steps, for TensorBoard or Perfetto.")
    sharding: Literal["data", "full", "tensor"] = _machine(
        "data", "Copy the state to each device, split it, or split each layer's work."
    )
    tensor_devices: int | None = _machine(
        None, "With tensor sharding, the devices that share a layer; by default a host's.", 1
    )
    coordinator: str | None = _machine(None, "HOST:PORT of process 0, unless a launcher tells JAX.")
    processes: int = _machine(1, "How many processes train together.", 1)
    process_id: int = _machine(0, "Which of them this is.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, checked(setting, getattr(self, setting.name)))
        self._check_model()
        self._check_data()
        self._check_combinations()

    @property
    def parts(self) -> dict[str, "Recipe"]:
        """A recipe for each data set of the mixture, by name; otherwise only this one."""
        return {name: self._part(name) for name in sorted(self.mixture, key=str)} or {"": self}

    @property
    def validates(self) -> bool:
        return any(part.valid for part in self.parts.values())

    def weight_of(self, part: str) -> float:
        return self.mixture.get(part, {}).get("weight", 1)

    def sets(self, name: str) -> bool:
        """Whether the setting differs from its default."""
        return bool(getattr(self, name) != getattr(Recipe, name, {}))

    def require_start(self) -> None:
        """Only a run that is given a module can do without both a model and a preset."""
        if (self.model is None) == (self.preset is None):
            raise JaxbartError(
                "Give either --model NAME to fine-tune, or --preset NAME to start from scratch."
            )

    def refuse(self, reason: str, *names: str) -> None:
        """Raise if any of these settings differs from its default."""
        for name in filter(self.sets, names):
            raise JaxbartError(f"{name} is {reason}; leave it out.")

    def _part(self, name: str) -> "Recipe":
        is_plain = isinstance(name, str) and bool(re.fullmatch("[a-z0-9_]{1,100}", name))
        require(is_plain, "A name in mixture", name, "lower-case letters, digits and _")
        own, known = self.mixture[name], (*PART_SETTINGS, "weight")
        require(isinstance(own, Mapping), f"mixture.{name}", own, "a table of settings")
        with blamed_on(f"mixture.{name}"):
            for key in own.keys() - known:
                raise JaxbartError(f"a part cannot set {key}.{suggestion(str(key), known)}")
            weight = self.weight_of(name)
            require(is_number(weight) and 1e-6 <= weight <= 1e9, "weight", weight, "1e-6 to 1e9")
            if not own.get("train"):
                raise JaxbartError("it has no file to learn from; give it train.")
            task = own.get("task", self.task)
            if task != self.task and not all(
                x in ("seq2seq", "denoise") for x in (task, self.task)
            ):
                raise JaxbartError("only seq2seq and denoise can be mixed; leave out its task.")
            unused = ["metric", "patience", "final"] * (not own.get("valid"))
            unused += ["target_field", "source_prefix", "noise", "noise_rate"] * (task != self.task)
            unused += ["source_field"] * (task in _OF_TEXT_ALONE and self._is_plain_text(own))
            changes = {key: getattr(Recipe, key) for key in unused} | dict(own)
            changes.pop("weight", None)
            return replace(self, mixture={}, **changes)

    def _is_plain_text(self, part: Mapping[str, Any]) -> bool:
        """Whether a part's files have no fields, so that the mixture's own do not apply to it."""
        format = part.get("input_format", self.input_format)
        if part.get("lines", self.lines) or format:
            return format in (None, "text")
        paths = part["train"] if isinstance(part["train"], list | tuple) else [part["train"]]
        return all(is_named_as_text(Path(str(path))) for path in paths)

    def _check_model(self) -> None:
        if self.preset is not None:
            self.require_start()
            require_choice("preset", self.preset, PRESETS)
        if self.model is None:
            self.refuse("for a --model", "lora_rank", "revision", "keep_layers")
        known = {x.name for x in fields(Config)} - {"head", "labels"}
        for name in self.architecture:
            if name not in known:
                raise JaxbartError(f"architecture has no field {name}.{suggestion(name, known)}")
            if self.model and name not in DROPOUTS:
                remedy = "use --keep-layers" if "layers" in name else "change it in a --preset"
                raise JaxbartError(f"A trained model's {name} is fixed; {remedy}.")
        for side, layers in self.keep_layers.items():
            require_choice("A key of keep_layers", side, ("encoder", "decoder"))
            holds = is_list_of(layers, is_integer) and len(layers) > 0
            require(holds, f"keep_layers.{side}", layers, "a list of layers, numbered from 0")

    def _check_data(self) -> None:
        if self.mixture:
            self.refuse("set by each part of a mixture", "train", "valid")
        if not (self.train or self.mixture) or not self.out:
            raise JaxbartError("Give --train FILE to learn from, and --out FOLDER for the run.")
        if "-" in (*self.train, *self.valid):
            raise JaxbartError("Training reads its data more than once; give a file, not -.")
        for noise in self.noise:
            require_choice("noise", noise, NOISES)
        if SPAN_CORRUPTION in self.noise and len(self.noise) > 1:
            raise JaxbartError(f"{SPAN_CORRUPTION} has targets of its own; give no other noise.")
        judged = self.final == "best" or self.sets("metric") or self.patience
        if not self.validates and judged:
            raise JaxbartError(
                "final=best, metric and patience are judged on validation data; give --valid FILE."
            )
        for key, tasks in _TASKS_THAT_READ.items():
            name, _, value = key.partition("=")
            is_used = getattr(self, name) == value if value else self.sets(name)
            is_free = self.objective is not None and name == "beta"  # For the user's own loss.
            if is_used and self.task not in tasks and not is_free:
                raise JaxbartError(f"{key} is only for {' and '.join(tasks)}; leave it out.")

    def _check_combinations(self) -> None:
        if self.epochs is not None:
            self.refuse("worked out from epochs", "steps")
        else:
            self.check_warmup(self.steps)
        if self.task in ("embed", "preference", "reward"):
            self.refuse(f"not for {self.task}, which has no labels", "label_smoothing")
        if self.task == "reward" and self.reward is None:
            raise JaxbartError("Give --reward rouge, --reward bleu or --reward FILE.py:FUNCTION.")
        if self.task == "preference":
            require(self.beta != 0, "beta", self.beta, "above 0")
        if self.objective is not None:
            fields = ("source_field", "target_field", "source_prefix")
            self.refuse("for the built-in objectives", "task", "teacher", *fields)
        if self.optimizer == "adafactor":
            self.refuse("not read by adafactor", "adam_beta2")
        if self.teacher is None:
            self.refuse("for a --teacher", "distill")
        if self.teacher is None or self.distill != "logits":
            self.refuse("for a --teacher's logits", "teacher_weight", "teacher_temperature")
        if (self.processes > 1) != bool(self.coordinator) or self.process_id >= self.processes:
            raise JaxbartError(
                "Several processes each need --coordinator HOST:PORT, --processes N and a "
                "--process-id below N."
            )

    def check_warmup(self, steps: int) -> None:
        if (self.warmup_steps or 0) > steps and self.schedule != "inverse-sqrt":
            raise JaxbartError(f"warmup_steps exceeds steps ({steps}); lower it.")
