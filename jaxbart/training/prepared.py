"""What a run works out once, before its first step: the first model, and the data as token ids."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxbart.config import DROPOUTS
from jaxbart.errors import JaxbartError
from jaxbart.files.records import Record
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, require_tokenizer, write_checkpoint
from jaxbart.hub.families import family_that_holds
from jaxbart.hub.settings import read_settings, write_settings
from jaxbart.storage import read_json_object, whole_or_absent, write_json
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from jaxbart.training import distillation, modules, pipeline
from jaxbart.training.corpus import Corpus, write_corpus
from jaxbart.training.labels import REGRESSION
from jaxbart.training.losses import Teacher
from jaxbart.training.objectives import objective_for
from jaxbart.training.recipe import Recipe
from jaxbart.training.sharding import on_host
from jaxbart.training.start import starting_model
from jaxbart.training.trainable import split_weights

PREFIXED_TASK = "fine-tuned"  # The `task` under which a model keeps its recipe's source prefix.


class Prepared:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, recipe: Recipe, module: Any) -> None:
        with on_host(), whole_or_absent(self.folder) as partial:
            partial.mkdir()
            _prepare(recipe, module, partial)

    def start(self, recipe: Recipe, module: Any = None) -> Checkpoint:
        """The model before the first step. A module's weights are its own, and are not stored."""
        folder = self.folder / "model"
        if module is not None:
            settings = replace(read_settings(folder), config=module.config)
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
        shares = (recipe.teacher_weight, recipe.teacher_temperature)
        return Teacher(model.params, model.settings.config, *shares)

    def module_description(self) -> dict[str, str]:
        return read_json_object(self.folder / "module.json")

    def corpora(self, recipe: Recipe) -> list[Corpus]:
        """The training data, and the validation data if there is any."""
        return [Corpus(self.folder / x) for x in ("train", "valid") if getattr(recipe, x)]

    def steps(self, recipe: Recipe) -> int:
        """The length of the whole run."""
        if recipe.epochs is None:
            return recipe.steps
        corpora = self.corpora(recipe)
        shape = pipeline.batch_shape(corpora, recipe.batch_tokens)
        return pipeline.steps_for(recipe.epochs, corpora[0], shape, recipe.seed)


def _prepare(recipe: Recipe, module: Any, folder: Path) -> None:
    kind, outputs = objective_for(recipe), folder / "teacher-outputs.jsonl"

    def records(part: str) -> Iterator[Record]:
        if part == "train" and recipe.distill == "outputs":
            if not outputs.exists():  # Only now, when the cheaper checks have passed.
                distillation.write_teacher_outputs(recipe, outputs)
            yield from distillation.read_teacher_outputs(outputs)
        else:
            yield from kind.records(recipe, getattr(recipe, part))

    labels, teacher = kind.label_set(recipe), None
    if recipe.teacher and recipe.distill == "logits":
        teacher = read_checkpoint(recipe.teacher)
        if labels.fits(teacher.settings):
            labels = labels._replace(names=teacher.settings.config.labels)
    if labels.problem_type == REGRESSION and (recipe.sets("metric") or recipe.label_smoothing):
        raise JaxbartError("The labels are real numbers; leave out metric and label_smoothing.")
    model = starting_model(recipe, module, records("train"), labels)
    objective = kind(recipe, model.settings, require_tokenizer(model.tokenizer))
    split_weights(recipe, model.params)  # A bad pattern is refused before the run exists.
    if teacher:
        distillation.check_teacher(teacher, objective)
        write_checkpoint(folder / "teacher", teacher)

    for part in ("valid", "train"):
        origin = ", ".join(getattr(recipe, part))
        if origin and not write_corpus(folder / part, objective.stored(records(part), origin)):
            raise JaxbartError(f"No example of {origin} is usable; raise max_length.")
    if module is not None:
        corpus = Corpus(folder / "train")
        shape = pipeline.batch_shape([corpus], recipe.batch_tokens)
        batches = pipeline.validation_batches(corpus, objective, shape, range(shape.rows))
        modules.require_stateless(module, next(iter(batches)))
    if recipe.epochs and recipe.warmup_steps:
        recipe.check_warmup(Prepared(folder).steps(recipe))
    _write_start(recipe, _with_defaults(recipe, model, Corpus(folder / "train")), folder)


def _with_defaults(recipe: Recipe, model: Checkpoint, corpus: Corpus) -> Checkpoint:
    """The model, set up to generate as it is taught to."""
    settings = model.settings
    if len(settings.config.sides) == 2 and settings.config.head == "language":
        # Otherwise `generate` would stop short of the targets that the model has learnt.
        length = max(settings.options.get("max_length") or 0, corpus.longest["labels"] + 1)
        settings = replace(settings, options=settings.options | {"max_length": length})
    if recipe.source_prefix:
        by_task = settings.options_by_task | {PREFIXED_TASK: {"prefix": recipe.source_prefix}}
        settings = replace(settings, options_by_task=by_task)
    return replace(model, settings=settings)


def _write_start(recipe: Recipe, model: Checkpoint, folder: Path) -> None:
    if isinstance(model.params, dict):
        write_checkpoint(folder / "model", model)
        return
    (folder / "model").mkdir()
    family = family_that_holds(model.settings.config, model.settings.family)
    write_settings(folder / "model", replace(model.settings, family=family))
    require_tokenizer(model.tokenizer).save(folder / "model")
    write_json(folder / "module.json", modules.describe(model.params, recipe.freeze))
