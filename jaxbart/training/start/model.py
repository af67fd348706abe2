"""The model that a run starts from: a checkpoint given the task's head, a preset, or a module."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import jax
import numpy as np

from jaxbart.config import Config
from jaxbart.errors import JaxbartError
from jaxbart.functional.initializers import init, initial_value
from jaxbart.functional.params import head_spec, parameter_shapes
from jaxbart.host import require_memory
from jaxbart.hub.checkpoint import Checkpoint, read_checkpoint, read_config, require_tokenizer
from jaxbart.hub.locate import locate
from jaxbart.hub.modules import holds_a_module, restore_module
from jaxbart.hub.sentence_transformers import read_embedding
from jaxbart.hub.settings import Settings, read_settings
from jaxbart.nn.models import check_model
from jaxbart.tasks.translating.direction import with_target_language
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from jaxbart.training.data import vocabulary
from jaxbart.training.objectives import Records, objective_for, targets_of
from jaxbart.training.objectives.labels import LabelSet
from jaxbart.training.recipe import SPAN_CORRUPTION, WRITING_TASKS, Recipe
from jaxbart.training.start import spelling, surgery
from jaxbart.training.step import modules

_log = logging.getLogger(__name__)
_SENTINELS = 100  # As T5 has.
_EXAMPLES = {
    ("encoder", "decoder"): "an encoder-decoder, such as facebook/bart-base",
    ("encoder",): "an encoder, such as FacebookAI/roberta-base",
    ("decoder",): "a decoder, such as openai-community/gpt2",
}


def starting_model(recipe: Recipe, module: Any, records: Records, labels: LabelSet) -> Checkpoint:
    """Its vocabulary can spell the targets in `records`. A new one is learnt from them."""
    if module is not None:
        model = _around_module(recipe, module, records, labels)
    elif recipe.model and holds_a_module(recipe.model):
        raise JaxbartError(
            f"{recipe.model} has layers of your own; name them with --module FILE.py:FUNCTION."
        )
    elif recipe.preset:
        model = _from_preset(recipe, records, labels)
    else:
        model = _with_head(recipe, read_checkpoint(recipe.model or "", recipe.revision), labels)
    if recipe.keep_layers:
        model = surgery.with_layers(model, recipe.keep_layers)
    model = _with_vocabulary(recipe, _with_languages(recipe, model), records)
    options = model.settings.options | require_tokenizer(model.tokenizer).target_options
    settings = replace(model.settings, options=options, problem_type=labels.problem_type)
    return objective_for(recipe).adapt(recipe, replace(model, settings=settings))


def saved_module(recipe: Recipe, function: Callable[[Config], Any]) -> Any:
    """The recipe's model, which has the user's own layers, in the module that `function` builds."""
    check_model(module := function(read_config(recipe.model or "")))
    restore_module(module, recipe.model or "")
    return module


def module_from(function: Callable[[Config], Any], start: Checkpoint, *, copies: bool) -> Any:
    """The user's module for the starting model. With `copies`, it takes that model's weights."""
    config = start.settings.config
    check_model(module := function(config))
    for name in ("sides", "head", "labels", "vocab_size", "d_model"):
        if (found := getattr(module.config, name)) != (wanted := getattr(config, name)):
            raise JaxbartError(
                f"The module has {name}={found!r:.80}, and the run needs {wanted!r:.80}; build it "
                "from the config that the function is given."
            )
    if copies and (unused := modules.copy_matching(start.params, module)):
        _log.info(
            f"The module has no place for {len(unused):,} of the model's arrays, such as "
            f"{unused[0]}. Its other weights are the model's."
        )
    return module


def _with_languages(recipe: Recipe, model: Checkpoint) -> Checkpoint:
    if recipe.task == "transcribe":  # Each example names its own.
        return model
    tokenizer, options = require_tokenizer(model.tokenizer), model.settings.options
    tokenizer = tokenizer.for_languages(recipe.source_language, recipe.target_language)
    if any(part.task in WRITING_TASKS for part in recipe.parts.values()):
        return replace(model, tokenizer=with_target_language(tokenizer, options))
    return replace(model, tokenizer=tokenizer.for_options(options))


def _with_vocabulary(recipe: Recipe, model: Checkpoint, records: Records) -> Checkpoint:
    """With the recipe's `add_tokens`, and whatever else the targets need."""
    # A missing character joins the vocabulary itself, where the text around it keeps its spacing.
    tokenizer = require_tokenizer(model.tokenizer).target
    characters = [x for x in recipe.add_tokens if len(x) == 1 and tokenizer.missing_pieces(x)]
    if tokens := [x for x in recipe.add_tokens if x not in characters]:
        model = surgery.with_tokens(model, tokens)
    targets = chain(characters, targets_of(recipe, records))
    return spelling.with_missing_tokens(recipe, model, targets)


def _check_shape(recipe: Recipe, config: Config, name: str | None) -> None:
    if config.sides not in (shapes := objective_for(recipe).shapes):
        is_decoder = recipe.task == "seq2seq" and config.sides == ("decoder",)
        chat = "use --task chat, whose fields are messages, or prompt and completion"
        raise JaxbartError(
            f"The task {recipe.task} needs {_EXAMPLES[shapes[0]]}, which {name} is not; "
            f"{chat if is_decoder else 'change the task or the model'}."
        )


def _preset_config(recipe: Recipe, labels: LabelSet) -> Config:
    objective, whole = objective_for(recipe), Config.preset(recipe.preset or "")
    sides = next((x for x in objective.shapes if set(x) <= set(whole.sides)), None)
    if sides is None:
        _check_shape(recipe, whole, recipe.preset)
    dropped = {f"{side}_layers": 0 for side in whole.sides if side not in (sides or ())}
    changes = {**recipe.architecture, **dropped, "head": objective.head, "labels": labels.names}
    return replace(whole, **changes)


def _new_vocabulary(
    recipe: Recipe, config: Config, records: Records
) -> tuple[Tokenizer, dict[str, Any]]:
    """A tokenizer of at most `config.vocab_size` ids, and the decoding options that go with it."""
    parts = recipe.parts
    texts = (x for k, part in parts.items() for x in objective_for(part).texts(part, records(k)))
    has_spans = any(SPAN_CORRUPTION in part.noise for part in parts.values())
    sentinels = min(_SENTINELS, config.vocab_size // 4) * has_spans
    breaks = spelling.breaks_in(targets_of(recipe, records))  # These get their tokens later.
    of_pieces = replace(config, vocab_size=config.vocab_size - sentinels - len(breaks))
    return vocabulary.learn_tokenizer(texts, of_pieces, recipe.seed, sentinels), {
        "decoder_start_token_id": vocabulary.START,
        "eos_token_id": vocabulary.END,
        "pad_token_id": vocabulary.PAD,
        "num_beams": 4 if config.has_encoder else 1,
    }


def _from_preset(recipe: Recipe, records: Records, labels: LabelSet) -> Checkpoint:
    config = _preset_config(recipe, labels)
    _check_shape(recipe, config, recipe.preset)
    tokenizer, options = _new_vocabulary(recipe, config, records)
    config = replace(config, vocab_size=tokenizer.size)
    size = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(config)))
    require_memory(
        4 * size, None, f"A model of {size:,} parameters", "make the architecture smaller"
    )
    params = init(config, jax.random.key(recipe.seed))
    return Checkpoint(params, Settings(config, options=options), tokenizer)


def _with_head(recipe: Recipe, trained: Checkpoint, labels: LabelSet) -> Checkpoint:
    """The model's own head is kept if it is the task's, and knows the labels."""
    config = replace(trained.settings.config, **recipe.architecture)
    head = objective_for(recipe).head
    _check_shape(recipe, config, recipe.model)
    params: Any = trained.params
    if config.head != head or not labels.fits(trained.settings):
        config = replace(config, head=head, labels=labels.names)
        shapes = parameter_shapes(config)
        embedding = {
            name: params["embedding"].get(name, np.zeros(x.shape, np.float32))
            for name, x in shapes["embedding"].items()
        }
        params = {name: params.get(name) for name in shapes} | {"embedding": embedding}
        if "head" in shapes:
            params["head"] = _new_head(config, recipe.seed)
        if None in params.values():
            raise JaxbartError(f"{recipe.model} has no weights to score tokens; choose another.")
    return replace(trained, params=params, settings=replace(trained.settings, config=config))


def _new_head(config: Config, seed: int) -> Any:
    parameters, structure = jax.tree.flatten(head_spec(config))
    keys = jax.random.split(jax.random.key(seed), len(parameters))
    pairs = zip(parameters, keys, strict=True)
    return jax.tree.unflatten(structure, [initial_value(*pair, config.init_std) for pair in pairs])


def _around_module(recipe: Recipe, module: Any, records: Records, labels: LabelSet) -> Checkpoint:
    config: Config = module.config
    _check_shape(recipe, config, "the module")
    _check_agrees(recipe, config, labels)
    if recipe.model is None:
        tokenizer, options = _new_vocabulary(recipe, config, records)
        return Checkpoint(module, Settings(config, options=options), tokenizer)
    folder = locate(recipe.model, recipe.revision)
    settings = read_settings(folder)
    if config.vocab_size < settings.config.vocab_size:
        raise JaxbartError(
            f"The module has {config.vocab_size:,} tokens, and {recipe.model} has "
            f"{settings.config.vocab_size:,}; give the model that the module was made from."
        )
    settings = replace(settings, config=config, embedding=read_embedding(folder, config.d_model))
    return Checkpoint(module, settings, read_tokenizer(folder))


def _check_agrees(recipe: Recipe, config: Config, labels: LabelSet) -> None:
    """A module is trained as it is, so whatever else describes the architecture must match it."""
    for name in filter(recipe.sets, ("keep_layers", "add_tokens")):
        raise JaxbartError(f"{name} does not apply to a module; make that change to the module.")
    wanted = asdict(_preset_config(recipe, labels)) if recipe.preset else dict(recipe.architecture)
    wanted |= {"head": objective_for(recipe).head, "labels": config.labels}
    if not labels.fits(Settings(config, problem_type=labels.problem_type)):
        wanted["labels"] = labels.names
    for name, value in wanted.items():
        if (found := getattr(config, name)) != value:
            raise JaxbartError(
                f"The module's config has {name}={found!r:.80}, and the recipe needs "
                f"{value!r:.80}; change one of them."
            )
