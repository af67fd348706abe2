"""What a run works out once, before its first step: the first model, and the data as token ids."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from jaxbart.config import DROPOUTS
from jaxbart.decoding.options import as_ids
from jaxbart.errors import JaxbartError
from jaxbart.files.records import Record
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, require_tokenizer, write_checkpoint
from jaxbart.hub.families import family_that_holds
from jaxbart.hub.modules import holds_a_module
from jaxbart.hub.sentence_transformers import read_embedding
from jaxbart.hub.settings import read_settings, write_settings
from jaxbart.hub.weight_files import has_weights
from jaxbart.storage import read_json_object, whole_or_absent, write_json
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from jaxbart.training.data import pipeline
from jaxbart.training.data.corpus import Corpus, write_corpus
from jaxbart.training.objectives import Objective, Records, objective_for, targets_of
from jaxbart.training.objectives.labels import REGRESSION
from jaxbart.training.own_code import OwnCode
from jaxbart.training.recipe import Recipe
from jaxbart.training.run.folder import CODE_FILE
from jaxbart.training.sharding import on_host
from jaxbart.training.start import distillation, spelling
from jaxbart.training.start.model import module_from, saved_module, starting_model
from jaxbart.training.step import modules
from jaxbart.training.step.losses import Teacher
from jaxbart.training.step.trainable import split_weights

PREFIXED_TASK = "fine-tuned"  # The `task` under which a model keeps its recipe's source prefix.
_SHARED_ENCODER = "teacher/shares-encoder"  # An empty file.
_REFERENCE = "reference.safetensors"
_SAMPLE = 1000  # Examples that are looked at, to learn how the data's texts end.


class Prepared:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, recipe: Recipe, code: OwnCode) -> OwnCode:
        """Returns the code, with its module built."""
        with on_host(), whole_or_absent(self.folder) as partial:
            partial.mkdir()
            code = _prepare(recipe, code, partial)
        distillation.discard_progress(self.folder.parent)
        return code

    def build_module(self, recipe: Recipe, function: Any) -> Any:
        """What the user's function makes of the first model."""
        with on_host():
            if recipe.model and holds_a_module(recipe.model):
                return saved_module(recipe, function)
            if has_weights(self.folder / "model"):
                return module_from(function, self.start(recipe), copies=bool(recipe.model))
            return function(read_settings(self.folder / "model").config)

    def start(self, recipe: Recipe, module: Any = None) -> Checkpoint:
        """The model before the first step. With a `module`, the weights are that module's."""
        folder = self.folder / "model"
        if module is not None:
            embedding = read_embedding(folder, module.config.d_model)
            settings = replace(read_settings(folder), config=module.config, embedding=embedding)
            return Checkpoint(module, settings, read_tokenizer(folder))
        with on_host():
            start = read_checkpoint(folder)
        # A family's config.json may have one key for several dropout rates.
        rates = {name: rate for name, rate in recipe.architecture.items() if name in DROPOUTS}
        config = replace(start.settings.config, **rates)
        return replace(start, settings=replace(start.settings, config=config))

    def teacher(self, recipe: Recipe) -> Teacher | None:
        if not (recipe.teacher and recipe.distill == "logits"):
            return None
        with on_host():
            model = read_checkpoint(self.folder / "teacher")
        shares_encoder = (self.folder / _SHARED_ENCODER).exists()
        params = {k: x for k, x in model.params.items() if not (shares_encoder and k == "encoder")}
        mixing = (recipe.teacher_weight, recipe.teacher_temperature)
        return Teacher(params, model.settings.config, *mixing, shares_encoder)

    def reference(self, trained: Any) -> Any:
        """The first values of the weights that are trained. A module may have others by now."""
        path = self.folder / _REFERENCE
        return load_file(path) if path.exists() else trained

    def module_description(self) -> dict[str, str]:
        return read_json_object(self.folder / "module.json")

    def sources(self, recipe: Recipe) -> list[pipeline.Source]:
        """The data of each of the recipe's parts."""
        return [
            pipeline.Source(
                Corpus(self.folder / _named("train", name)),
                Corpus(self.folder / _named("valid", name)) if part.valid else None,
                recipe.weight_of(name),
            )
            for name, part in recipe.parts.items()
        ]

    def batch_shape(self, recipe: Recipe) -> pipeline.PackedShape:
        return objective_for(recipe).batch_shape(recipe, self.sources(recipe))

    def steps(self, recipe: Recipe) -> int:
        """The length of the whole run."""
        if recipe.epochs is None:
            return recipe.steps
        shape = self.batch_shape(recipe)
        return pipeline.steps_for(recipe.epochs, self.sources(recipe), shape, recipe.seed)


def _named(stem: str, part: str) -> str:
    return f"{stem}-{part}" if part else stem


def _prepare(recipe: Recipe, code: OwnCode, folder: Path) -> OwnCode:
    def records(name: str) -> Iterator[Record]:
        part = recipe.parts[name]
        if recipe.distill != "outputs":
            yield from objective_for(part).records(part, part.train)
            return
        path = folder / f"{_named('teacher-outputs', name)}.jsonl"
        if not path.exists():  # Only now, when the cheaper checks have passed.
            distillation.write_teacher_outputs(part, path, progress_folder=folder.parent)
        yield from distillation.read_teacher_outputs(part, path)

    if code.builds_module and recipe.model and holds_a_module(recipe.model):
        code = replace(code, module=saved_module(recipe, code.module))
    start, teacher = _first_models(recipe, None if code.builds_module else code.module, records)
    model = start
    if code.builds_module:
        code = replace(code, module=module_from(code.module, start, copies=bool(recipe.model)))
        model = Checkpoint(
            code.module, replace(start.settings, config=code.module.config), start.tokenizer
        )
    trained, _ = split_weights(recipe, model.params)  # It refuses a bad pattern.
    tokenizer, prepared = require_tokenizer(model.tokenizer), Prepared(folder)
    objectives = {
        k: objective_for(x)(x, model.settings, tokenizer) for k, x in recipe.parts.items()
    }
    if teacher:
        for objective in objectives.values():
            distillation.check_teacher(teacher, objective)
        write_checkpoint(folder / "teacher", teacher)
        if distillation.shares_encoder(teacher, model, trained):
            (folder / _SHARED_ENCODER).touch()
    for name, objective in objectives.items():
        _write_corpora(objective, records, name, folder)

    sources = prepared.sources(recipe)
    if code.module is not None:
        shape, first = prepared.batch_shape(recipe), next(iter(objectives.values()))
        batches = pipeline.validation_batches(
            sources[0].train, first.drawn, shape, range(shape.rows)
        )
        modules.require_stateless(code.module, next(iter(batches)))
        write_json(folder / "module.json", modules.describe(code.module, recipe.freeze))
        if first.uses_reference:
            arrays = {path: np.array(x, order="C") for path, x in trained.items()}
            (folder / _REFERENCE).write_bytes(save(arrays))
    if recipe.epochs and recipe.warmup_steps:
        recipe.check_warmup(prepared.steps(recipe))
    if described := code.describe(recipe, lambda: trained):
        write_json(folder / CODE_FILE, described)
    for (name, objective), source in zip(objectives.items(), sources, strict=True):
        start = _with_defaults(objective, start, source.train, name or PREFIXED_TASK)
    _write_start(start, folder / "model")
    return code


def _first_models(
    recipe: Recipe, module: Any, records: Records
) -> tuple[Checkpoint, Checkpoint | None]:
    """The student, and the teacher if the student learns its logits."""
    labels, teacher = objective_for(recipe).label_set(recipe), None
    if recipe.teacher and recipe.distill == "logits":
        teacher = read_checkpoint(recipe.teacher)
        if labels.fits(teacher.settings):
            labels = labels._replace(names=teacher.settings.config.labels)
        targets, tokenizer = targets_of(recipe, records), require_tokenizer(teacher.tokenizer)
        if missing := spelling.missing_tokens(recipe, tokenizer, targets):
            raise spelling.cannot_spell("the teacher", missing, "fine-tune the teacher on it first")
    is_judged_by_loss = recipe.metric in ("loss", "custom_loss")
    if labels.problem_type == REGRESSION and (recipe.label_smoothing or not is_judged_by_loss):
        raise JaxbartError("The labels are real numbers; leave out metric and label_smoothing.")
    return starting_model(recipe, module, records, labels), teacher


def _write_corpora(objective: Objective, records: Records, name: str, folder: Path) -> None:
    recipe = objective.recipe
    for use, rows in (("valid", objective.records(recipe, recipe.valid)), ("train", records(name))):
        origin = ", ".join(getattr(recipe, use))
        examples = objective.stored(rows, origin)
        # With `special_tokens`, the data may itself hold `<unk>`, as WikiText does.
        if use == "train" and objective.head == "language" and not recipe.special_tokens:
            examples = spelling.all_spelt(examples, objective.tokenizer)
        if origin and not write_corpus(folder / _named(use, name), examples):
            raise JaxbartError(f"No example of {origin} is usable; raise max_length.")


def _with_defaults(
    objective: Objective, model: Checkpoint, corpus: Corpus, task: str
) -> Checkpoint:
    """The model, set up to generate as it is taught to. It keeps a source prefix under `task`."""
    recipe, settings = objective.recipe, model.settings
    if len(settings.config.sides) == 2 and settings.config.head == "language":
        # Otherwise `generate` would stop short of the targets that the model has learnt.
        longest = objective.longest_output(corpus.longest["labels"])
        length = max(settings.options.get("max_length") or 0, longest + 1)
        settings = replace(settings, options=settings.options | {"max_length": length})
    elif objective.always_ends or (
        recipe.task == "causal-lm" and _teaches_ending(corpus, settings.options)
    ):
        window = {"max_length": settings.config.max_position_embeddings}
        settings = replace(settings, options=window | settings.options)
    if recipe.source_prefix:
        by_task = settings.options_by_task | {task: {"prefix": recipe.source_prefix}}
        settings = replace(settings, options_by_task=by_task)
    return replace(model, settings=settings)


def _teaches_ending(corpus: Corpus, options: dict[str, Any]) -> bool:
    """Whether most examples are whole texts that end in EOS, and not blocks of a running text."""
    sample = range(0, len(corpus), -(-len(corpus) // _SAMPLE))
    ends = as_ids(options.get("eos_token_id"))
    return sum(corpus[index]["labels"][-1] in ends for index in sample) > len(sample) / 2


def _write_start(model: Checkpoint, folder: Path) -> None:
    """The weights of a module that the user gave are its own, and are not stored."""
    if isinstance(model.params, dict):
        write_checkpoint(folder, model)
        return
    folder.mkdir()
    family = family_that_holds(model.settings.config, model.settings.family)
    write_settings(folder, replace(model.settings, family=family))
    require_tokenizer(model.tokenizer).save(folder)
