"""Extend a model's vocabulary until it can spell the texts that the model is to learn to write.

T5, for one, has no braces, no Ö and no line break. It would learn to write `<unk>` for them, or
nothing, with a loss that looks perfect.
"""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxbart.engine.examples import Example
from jaxbart.errors import JaxbartError
from jaxbart.hub.checkpoint import Checkpoint, require_tokenizer
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.tokenize.tokenizer_files import add_pieces, add_tokens
from jaxbart.training.recipe import Recipe
from jaxbart.training.start import surgery
from jaxbart.training.step.freezing import by_path, trained_paths

_BREAK = re.compile(r"[\n\t] *")  # A line break or a tab, with the indentation after it.
_CHARACTERS_AT_ONCE = 2**22
_log = logging.getLogger("jaxbart")


def breaks_in(texts: Iterable[str]) -> set[str]:
    return {found for text in texts for found in _BREAK.findall(text)}


def missing_tokens(recipe: Recipe, tokenizer: Tokenizer, targets: Iterable[str]) -> list[str]:
    """The pieces, and then the line breaks and tabs, that the tokenizer needs for `targets`."""
    tokenizer = (tokenizer.with_special_tokens() if recipe.special_tokens else tokenizer).target
    pieces, breaks = set[str](), set[str]()
    for texts in _batches(targets):
        words = " ".join({word for text in texts for word in text.split()})
        # Half a surrogate pair is refused later, with its place.
        pieces |= tokenizer.missing_pieces(words.encode(errors="ignore").decode())
        breaks |= breaks_in(texts)
    lost = (x for x in breaks if x not in tokenizer.decode(tokenizer.text_ids(f"a{x}a")))
    return [*sorted(pieces), *sorted(lost)]


def with_missing_tokens(recipe: Recipe, model: Checkpoint, targets: Iterable[str]) -> Checkpoint:
    """The model with the `missing_tokens`, or an error if the run could not learn them."""
    if not (missing := missing_tokens(recipe, require_tokenizer(model.tokenizer), targets)):
        return model
    if obstacle := _obstacle(recipe, model, missing):
        raise cannot_spell("the model", missing, obstacle)
    _log.info(f"Adding {_listed(missing)} to the vocabulary, since the training data has them.")
    # With equal initial embeddings, T5 could hardly learn to tell `{` from `}`.
    random = np.random.default_rng(recipe.seed)
    for are_breaks, group in itertools.groupby(missing, str.isspace):
        tokens = list(group)
        add = add_tokens if are_breaks else add_pieces
        tokenizer = add(require_tokenizer(model.tokenizer), tokens)
        if isinstance(model.params, dict):
            first_new = tokenizer.token_id(tokens[0]) or 0
            model = surgery.with_tokenizer(model, tokenizer, first_new, random)
        else:  # A module is trained as it is, and they take its spare rows.
            model = replace(model, tokenizer=tokenizer)
    return model


def cannot_spell(whose: str, missing: Sequence[str], remedy: str) -> JaxbartError:
    return JaxbartError(
        f"The training data has {_listed(missing)}, which {whose}'s vocabulary lacks; {remedy}, or "
        "take them out of the data."
    )


def all_spelt(examples: Iterable[Example], tokenizer: Tokenizer) -> Iterator[Example]:
    """The examples, unless a label is still unknown, as a whole word is to some tokenizers."""
    for example in examples:
        labels = np.asarray(example["labels"]).T.ravel().tolist()
        labels = [id for id in labels if id >= 0]
        if tokenizer.unknown_id in labels:
            raise JaxbartError(
                "The model's vocabulary cannot spell a word of the target "
                f"{tokenizer.decode(labels)!r:.200}; add it with --add-tokens, or "
                "change that target."
            )
        yield example


def _obstacle(recipe: Recipe, model: Checkpoint, missing: Sequence[str]) -> str | None:
    """What the user must change before the run can learn the new tokens, if anything."""
    if not isinstance(model.params, dict):
        size = require_tokenizer(model.tokenizer).size + len(missing)
        if size > model.settings.config.vocab_size:
            return f"build the module with vocab_size={size}"
        return "leave out freeze, so that they can be learnt" if recipe.freeze else None
    paths = by_path(model.params)
    for path in paths.keys() & {"embedding.weight", "output.weight"}:
        if path not in trained_paths(paths, recipe.freeze, strict=False):
            return f"let them be learnt with --freeze '!{path.partition('.')[0]}'"
    if recipe.lora_rank and not recipe.add_tokens:
        return f"give --add-tokens {missing[0]!r}, so that LoRA also trains the embedding"
    return None


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Each distinct word is looked at once in a batch, and memory stays bounded."""
    batch, size = list[str](), 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield from filter(None, [batch])


def _listed(tokens: Sequence[str]) -> str:
    more = f" and {len(tokens) - 10:,} more" if len(tokens) > 10 else ""
    return ", ".join(map(repr, tokens[:10])) + more
