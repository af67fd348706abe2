"""A checkpoint's architecture and its default decoding options, read and written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from jaxbart.config import Config
from jaxbart.decoding.defaults import SUPPORTED, UNSUPPORTED
from jaxbart.decoding.options import as_ids
from jaxbart.engine.examples import Example
from jaxbart.errors import JaxbartError, is_integer, require, require_choice
from jaxbart.hub.adapters import Adapter
from jaxbart.hub.families import family_named
from jaxbart.hub.family import NATIVE, Family
from jaxbart.hub.sentence_transformers import Pooler
from jaxbart.storage import VERSION_KEY, check_version, read_json_object, write_json
from jaxbart.tokenize.tokenizer import Tokenizer, Wrapped

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

FORMAT_VERSION = 1
_TOKEN_IDS = ("decoder_start_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Settings:
    config: Config
    family: Family = NATIVE
    options: dict[str, Any] = field(default_factory=dict)
    # Decoding options, and for T5 the `prefix` that it expects before a source.
    options_by_task: dict[str, dict[str, Any]] = field(default_factory=dict)
    # What a classifier was trained for. Without it, one label gets a sigmoid, several a softmax.
    problem_type: ProblemType | None = None
    embedding: Pooler | None = None
    speech: dict[str, Any] = field(default_factory=dict)  # See `Family.speech_keys`.

    @property
    def generation_config(self) -> dict[str, Any]:
        return dict(sorted((self.options | self.speech).items()))

    @property
    def start_token(self) -> int:
        if (token := self.options.get("decoder_start_token_id")) is None:
            raise JaxbartError(
                "The model names no start token; set decoder_start_token_id in its "
                "generation_config.json."
            )
        return token

    def framed(self, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer, with a `wrap` that gives the labels which follow the start token."""
        ends = as_ids(self.options.get("eos_token_id"))
        return tokenizer.framed(self.options.get("decoder_start_token_id"), ends)

    def example_of(self, tokens: Wrapped) -> Example:
        """One text or pair, for a model of any shape. BART gives it to encoder and decoder."""
        config, ids = self.config, tokens.ids
        if not config.has_encoder:
            return {"target": ids}
        source: Example = {"source": ids}
        if not config.has_decoder:
            return source | {"types": tokens.types} if config.type_vocab_size > 1 else source
        start = self.options.get("decoder_start_token_id")
        return source | {"target": [ids[-1] if start is None else start, *ids[:-1]]}


def read_settings(
    folder: Path, *, defaults_folder: Path | None = None, adapter: Adapter | None = None
) -> Settings:
    """Read `folder`'s config.json, as an `adapter` changes it.

    The generation_config.json is that of `defaults_folder`, or else of `folder`.
    """
    path = folder / "config.json"
    generation_path = (defaults_folder or folder) / "generation_config.json"
    stored = read_json_object(path)
    check_version(stored, FORMAT_VERSION, path)
    try:
        family = family_named(stored.get("model_type"))
        stored = adapter.adapt_config(stored, family) if adapter else stored
        config = family.read_config(stored)
        tasks = stored.get("task_specific_params") or {}
        are_objects = isinstance(tasks, dict) and all(isinstance(x, dict) for x in tasks.values())
        require(are_objects, "task_specific_params", tasks, "an object of objects")
        if (problem_type := stored.get("problem_type")) is not None:
            require_choice("problem_type", problem_type, get_args(ProblemType))
    except JaxbartError as error:
        raise JaxbartError(f"{path}: {error}") from None
    if generation_path.exists():
        options = _options(generation := read_json_object(generation_path))
        start = options.get("decoder_start_token_id")
        if len(config.sides) == 2 and start is None and "bos_token_id" in generation:
            options["decoder_start_token_id"] = generation["bos_token_id"]
    else:
        generation, options = stored, {**family.token_ids, **_options(stored)}
    speech = {key: generation[key] for key in family.speech_keys if key in generation}
    options = {name: value for name, value in options.items() if name not in speech}
    by_task = {
        task: _options(given) | ({"prefix": given["prefix"]} if given.get("prefix") else {})
        for task, given in tasks.items()
    }
    return Settings(config, family, options, by_task, problem_type, speech=speech)


def write_settings(folder: Path, settings: Settings) -> None:
    stored = {VERSION_KEY: FORMAT_VERSION} | settings.family.write_config(settings.config)
    ids = {name: settings.options[name] for name in _TOKEN_IDS if name in settings.options}
    stored = settings.family.with_token_ids(stored, ids)
    if settings.options_by_task:
        stored["task_specific_params"] = settings.options_by_task
    if settings.problem_type:
        stored["problem_type"] = settings.problem_type
    write_json(folder / "config.json", stored)
    if settings.embedding and (settings.config.head == "none" or settings.config.scores_tokens):
        settings.embedding.save(folder)
    if settings.config.head == "language":
        write_json(folder / "generation_config.json", settings.generation_config)
    for name, content in settings.family.further_files(settings.config).items():
        write_json(folder / name, content)


# `transformers` gives a checkpoint's keys of these names no meaning.
_ONLY_ASKED = {"stop", "regex", "json_schema"}


def _options(stored: dict[str, Any]) -> dict[str, Any]:
    known = (SUPPORTED | UNSUPPORTED.keys()) - _ONLY_ASKED
    options = {name: stored[name] for name in known & stored.keys()}
    if stored.get("force_bos_token_to_be_generated") and options.get("forced_bos_token_id") is None:
        options["forced_bos_token_id"] = stored.get("bos_token_id", 0)
    if is_integer(pad := options.get("pad_token_id", 0)) and pad < 0:  # Some Llamas mean "none".
        options["pad_token_id"] = None
    return options
