"""Read a checkpoint's tokenizer files, and settle which class they are for."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxbart.errors import JaxbartError
from jaxbart.storage import VERSION_KEY
from jaxbart.tokenize.assembly import Stored, assemble
from jaxbart.tokenize.classes import BY_MODEL_TYPE, CLASSES, GENERIC, WITH_TYPES, TokenizerClass
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.tokenize.vocabularies import algorithm_of

VOCABULARY_FILES = tuple(sorted({name for x in CLASSES.values() for name in x.files}))
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "sentencepiece.model",  # Kept beside a vocabulary that jaxbart learnt.
)
# Keys of `tokenizer_config.json` that change ids in ways that are not implemented.
_REFUSED = (
    "auto_map",
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "init_inputs",
    "separate_vocabs",
    "sp_model_kwargs",
)
_GENERIC_NAME = "PreTrainedTokenizerFast"


def read_tokenizer(
    folder: Path, model_type: str | None = None, *, changes: Path | None = None
) -> Tokenizer | None:
    """The tokenizer in `folder`, or None if it has no vocabulary.

    Args:
        folder: A checkpoint's files.
        model_type: The model's, for a folder that has no `config.json` to give it.
        changes: An adapter's folder, whose tokenizer files replace those of `folder`.
    """
    try:
        paths = {
            x: y / x for y in (folder, changes) for x in TOKENIZER_FILES if y and (y / x).exists()
        }
        files = {name: path.read_bytes() for name, path in paths.items()}
        if files.keys().isdisjoint(VOCABULARY_FILES):
            return None
        config = {"model_type": model_type}
        if (path := folder / "config.json").exists():
            config |= _object({path.name: path.read_bytes()}, path.name)
        return tokenizer_from(files, config)
    except JaxbartError as error:
        raise JaxbartError(f"The tokenizer in {folder} cannot be used: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OSError, RuntimeError) as error:
        raise JaxbartError(
            f"The tokenizer in {folder} is damaged ({error!s:.200}); download or save it again."
        ) from None


def tokenizer_from(files: Mapping[str, bytes], config: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that `files` define, for the model whose `config.json` is `config`."""
    stored = Stored(
        files=files,
        settings=_object(files, "tokenizer_config.json"),
        special_tokens=_object(files, "special_tokens_map.json"),
        added_ids=_object(files, "added_tokens.json"),
        description=_object(files, "tokenizer.json"),
    )
    name = stored.settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = name or _undeclared_class(stored, config.get("model_type"))
    if _is_read_as_stored(name, stored, config.get("model_type")):
        name = _GENERIC_NAME
    if (tokenizer_class := CLASSES.get(name.removesuffix("Fast"))) is None:
        known = ", ".join(_GENERIC_NAME if x == "PreTrainedTokenizer" else x for x in CLASSES)
        raise JaxbartError(f"its class, {name}, is not implemented; use a model with {known}.")
    if name.startswith("MT5") and stored.description:
        tokenizer_class = (
            GENERIC  # `transformers` 5 has no such class, and reads the file as it is.
        )
    for key in filter(stored.settings.get, _REFUSED):
        raise JaxbartError(
            f"tokenizer_config.json sets {key}, which is not implemented; remove it if the model "
            "can do without it."
        )
    if problem := _misfit(tokenizer_class, stored):
        raise JaxbartError(f"{name} {problem}; fetch the right files, or correct tokenizer_class.")
    stored.settings["tokenizer_class"] = name
    if tokenizer_class is GENERIC:
        # Models that jaxbart saved without this key were trained with type ids.
        inputs = WITH_TYPES["model_input_names"]
        inputs = inputs if VERSION_KEY in config else ["input_ids", "attention_mask"]
        stored.settings.setdefault("model_input_names", inputs)
    return assemble(tokenizer_class, stored)


def add_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """A tokenizer that also finds `tokens` in a text. New ones get ids from `tokenizer.size` up."""
    return tokenizer_from(tokenizer.files(tokens), {})


def add_pieces(tokenizer: Tokenizer, pieces: Sequence[str]) -> Tokenizer:
    """A tokenizer whose vocabulary also has `pieces`, which get consecutive ids."""
    return tokenizer_from(tokenizer.files_with_pieces(pieces), {})


def _object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        found = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{name} holds no JSON object")
    return found


def _is_read_as_stored(name: str, stored: Stored, model_type: Any) -> bool:
    """Whether `transformers` distrusts the class that is named, and follows `tokenizer.json`."""
    steps = json.dumps([stored.description.get(step) for step in ("pre_tokenizer", "decoder")])
    is_misnamed = name.startswith("LlamaTokenizer") and '"ByteLevel"' in steps
    return is_misnamed or model_type in ("modernbert", "umt5")


def _misfit(tokenizer_class: TokenizerClass, stored: Stored) -> str | None:
    """Why the class cannot read these files, if it cannot."""
    if stored.description and tokenizer_class.algorithm:
        found, wanted = algorithm_of(stored.description), tokenizer_class.algorithm
        return None if found == wanted else f"reads {wanted}, but tokenizer.json holds {found}"
    missing = [name for name in tokenizer_class.files if name not in stored.files]
    return f"needs {' and '.join(missing)}" if missing else None


def _undeclared_class(stored: Stored, model_type: Any) -> str:
    """The model type's class. If it has none that can read the files, one is detected."""
    usual = BY_MODEL_TYPE.get(model_type)
    names = [usual] if usual else []
    names += [_GENERIC_NAME, "MarianTokenizer", "BertTokenizer"]
    names += [
        "BartTokenizer" if b'"</s>"' in stored.files.get("vocab.json", b"") else "GPT2Tokenizer"
    ]
    fitting = (x for x in names if not _misfit(CLASSES[x.removesuffix("Fast")], stored))
    return next(fitting, names[0])
