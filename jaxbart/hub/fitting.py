"""Fit a config to a checkpoint's tensors, where they say more than config.json does.

`transformers` lets its caller choose the head, takes a stored position table over the computed
one, and ties only those copies of the embedding that are equal.
"""

from dataclasses import replace

import numpy as np

from jaxbart.config import Config
from jaxbart.functional.positions import sines_first
from jaxbart.hub.family import NATIVE, Family
from jaxbart.hub.tensors import Tensors
from jaxbart.hub.weight_files import Tensor


def name_tied_copies(tensors: Tensors, family: Family, config: Config) -> None:
    """Put each tied tensor under all its names, so that an adapter can change one use or all."""
    by_name = tensors.by_name
    may_tie_output = config.tie_word_embeddings or family.always_ties
    for names in family.tied_groups:
        first = next((by_name[name] for name in names if name in by_name), None)
        for name in names:
            may_tie = may_tie_output or name != family.output
            if first and may_tie and _are_equal(first, by_name.get(name, first)):
                by_name[name] = first


def fit_config(tensors: Tensors, family: Family, config: Config) -> Config:
    """The config that `tensors` are for. Of tied copies, only those that it reads are kept."""
    if family is NATIVE:
        return config
    if family.side_embeddings and not config.has_decoder:  # T5's encoder often comes with both.
        tensors.by_name = {k: x for k, x in tensors.by_name.items() if not k.startswith("decoder.")}
    for fit in (_fit_head, _fit_language_head, _fit_positions, _fit_embeddings):
        config = fit(tensors, family, config)
    return config


def _fit_head(tensors: Tensors, family: Family, config: Config) -> Config:
    """Encoders often name a class with the pretraining head and lack it, or the other way round."""
    if config.head not in ("none", "masked-language") or "masked-language" not in family.heads:
        return config
    bare, masked = replace(config, head="none"), replace(config, head="masked-language")
    head = family.stored_names(masked) - family.stored_names(bare)
    if head <= tensors.names:
        return masked
    return config if head & tensors.names else bare


def _fit_language_head(tensors: Tensors, family: Family, config: Config) -> Config:
    """Embedders that are made from a language model keep its class, and drop its output matrix."""
    lacks_output = not config.tie_word_embeddings and family.output not in tensors.by_name
    is_language_model = config.head == "language" and not config.has_encoder
    if is_language_model and lacks_output and family.classes_with("none"):
        return replace(config, head="none")
    return config


def _fit_positions(tensors: Tensors, family: Family, config: Config) -> Config:
    """Fine-tuning in `transformers` can train the table that starts as sinusoids."""
    if config.position_embedding_type != "sinusoidal_halves":
        return config
    learned = replace(config, position_embedding_type="learned")
    tables = tensors.names & family.stored_names(learned) - family.stored_names(config)
    return config if all(_are_sinusoids(tensors.read(name)) for name in tables) else learned


def _are_sinusoids(table: np.ndarray) -> bool:
    if table.ndim != 2:
        return False
    feature = sines_first(table.shape[1])
    angles = np.arange(len(table))[:, None] * 10000 ** (feature // 2 * -2 / len(feature))
    sinusoids = np.where(feature % 2 == 0, np.sin(angles), np.cos(angles))
    return np.allclose(table, sinusoids, rtol=0, atol=1e-6)


def _fit_embeddings(tensors: Tensors, family: Family, config: Config) -> Config:
    by_name = tensors.by_name
    if family.embedding not in by_name:
        return config  # The loader says what is missing.
    for original, copy in family.bias_copies.items():
        if copy in by_name:  # The copy is the one that `transformers` computes with.
            by_name[original] = by_name.pop(copy)
    by_side = [by_name.pop(name) for name in family.side_embeddings if name in by_name]
    if len(by_side) == len(config.sides) == 2 and not (
        config.share_embeddings and _are_equal(*by_side)
    ):
        by_name[family.side_embeddings[0]] = by_side[0]
        config = replace(config, share_embeddings=False)
    embedding = by_name[family.embedding] = by_side[-1] if by_side else by_name[family.embedding]
    output = by_name.pop(family.output, None)
    if output is None or not config.scores_tokens:
        return config
    if config.tie_word_embeddings and _are_equal(embedding, output):
        return config
    by_name[family.output] = output
    return replace(config, tie_word_embeddings=False)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or np.array_equal(first.read(), second.read())
