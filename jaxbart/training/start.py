"""The model that a run starts from: a checkpoint given the task's head, or random weights."""

from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from jaxbart.config import MOST_LABELS, Config
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.files.records import label_name
from jaxbart.functional.params import parameter_shapes
from jaxbart.host import require_memory
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, require_tokenizer
from jaxbart.hub.settings import Settings
from jaxbart.nn.models import TaskHead, shape_for
from jaxbart.recipe import Recipe
from jaxbart.training import vocabulary
from jaxbart.training.objectives import OBJECTIVES, Classify

_EXAMPLES = {
    ("encoder", "decoder"): "an encoder-decoder, such as facebook/bart-base",
    ("encoder",): "an encoder, such as FacebookAI/roberta-base",
    ("decoder",): "a decoder, such as openai-community/gpt2",
}


def starting_model(recipe: Recipe) -> Checkpoint:
    labels = _labels(recipe) if recipe.task == "classify" else ()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        if recipe.preset:
            return _from_preset(
                recipe, Config.preset(recipe.preset, **_shape_changes(recipe, labels))
            )
        return _with_head(recipe, read_checkpoint(recipe.model or "", recipe.revision), labels)


def _labels(recipe: Recipe) -> tuple[str, ...]:
    found: dict[str, str] = {}
    for record in Classify.records(recipe, recipe.train):
        with blamed_on(record.place):
            name = label_name(record.values[-1])
            if (earlier := found.setdefault(name.casefold().rstrip("."), name)) != name:
                raise JaxbartError(f"the label {name!r} was {earlier!r} before; spell it one way.")
        if len(found) > MOST_LABELS:
            raise JaxbartError(f"There are over {MOST_LABELS:,} labels; check --target-field.")
    if len(found) < 2:
        raise JaxbartError(f"Every row has the label {name!r}; a classifier needs two.")
    return tuple(sorted(found.values(), key=lambda name: (len(name) * name.isdigit(), name)))


def _check_shape(recipe: Recipe, config: Config) -> None:
    if config.sides not in (shapes := OBJECTIVES[recipe.task].shapes):
        raise JaxbartError(
            f"The task {recipe.task} needs {_EXAMPLES[shapes[0]]}, which "
            f"{recipe.model or recipe.preset} is not; change the task or the model."
        )


def _shape_changes(recipe: Recipe, labels: tuple[str, ...]) -> dict[str, Any]:
    objective, whole = OBJECTIVES[recipe.task], Config.preset(recipe.preset or "")
    sides = next((x for x in objective.shapes if set(x) <= set(whole.sides)), None)
    if sides is None:
        _check_shape(recipe, whole)
    dropped = {f"{side}_layers": 0 for side in whole.sides if side not in (sides or ())}
    return {**recipe.architecture, **dropped, "head": objective.head, "labels": labels}


def _from_preset(recipe: Recipe, config: Config) -> Checkpoint:
    _check_shape(recipe, config)
    objective = OBJECTIVES[recipe.task]
    is_text = [field.is_text for field in objective.fields(recipe)]
    texts = (
        value
        for record in objective.records(recipe, recipe.train)
        for value, wanted in zip(record.values, is_text, strict=True)
        if wanted
    )
    tokenizer = vocabulary.learn_tokenizer(texts, config, recipe.seed)
    config = replace(config, vocab_size=tokenizer.size)
    size = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(config)))
    require_memory(
        4 * size, None, f"A model of {size:,} parameters", "make the architecture smaller"
    )
    options = {
        "decoder_start_token_id": vocabulary.START,
        "eos_token_id": vocabulary.END,
        "pad_token_id": vocabulary.PAD,
        "num_beams": 4 if config.has_encoder else 1,
    }
    params = shape_for(config)(config, rngs=nnx.Rngs(recipe.seed)).params
    return Checkpoint(params, Settings(config, options=options), tokenizer)


def _with_head(recipe: Recipe, trained: Checkpoint, labels: tuple[str, ...]) -> Checkpoint:
    """The model's own head is kept if it is the task's, and knows the labels."""
    require_tokenizer(trained.tokenizer)
    config = replace(trained.settings.config, **recipe.architecture)
    head = OBJECTIVES[recipe.task].head
    _check_shape(recipe, config)
    params: Any = trained.params
    if config.head != head or not set(labels) <= set(config.labels):
        config = replace(config, head=head, labels=labels)
        shapes = parameter_shapes(config)
        embedding = {
            name: params["embedding"].get(name, jax.numpy.zeros(x.shape))
            for name, x in shapes["embedding"].items()
        }
        params = {name: params.get(name) for name in shapes} | {"embedding": embedding}
        if "head" in shapes:
            params["head"] = TaskHead(config, rngs=nnx.Rngs(recipe.seed)).params
        if None in params.values():
            raise JaxbartError(f"{recipe.model} has no weights to score tokens; choose another.")
    settings = replace(trained.settings, config=config, is_multi_label=False)
    return replace(trained, params=params, settings=settings)
