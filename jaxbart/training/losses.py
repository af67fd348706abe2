"""Cross-entropy for every head, summed over tokens so that any split of a batch adds up."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config
from jaxbart.engine.examples import IGNORED, Batch, pad_examples, teacher_forced
from jaxbart.errors import JaxbartError
from jaxbart.functional import heads
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.checks import check_ids
from jaxbart.functional.dropout import split_key
from jaxbart.functional.params import Params
from jaxbart.functional.transformer import final_states

SPAN_START, SPAN_END = 1, 2  # A span's labels are sums of these.


class Totals(NamedTuple):
    """Sums over a batch's labels."""

    loss: Float[Array, ""]
    correct: Float[Array, ""]
    labels: Float[Array, ""]


def seq2seq_batch(
    config: Config,
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    start_token: int,
) -> Batch:
    """A padded batch for teacher forcing, from ids that include their special tokens."""
    if not len(sources) == len(targets) > 0:
        raise JaxbartError(
            f"Give one target for each source, not {len(targets)} for {len(sources)}."
        )
    examples = [teacher_forced(*pair, start_token) for pair in zip(sources, targets, strict=True)]
    for index, example in enumerate(examples):
        for name, ids in example.items():
            check_ids(np.asarray(ids), config, f"The {name} of example {index}")
    lengths = {"source": max(map(len, sources)), "target": max(map(len, targets))}
    return pad_examples(examples, len(examples), lengths)


def count_labels(config: Config, labels: Int[Array, "*shape"]) -> Float[Array, ""]:
    counted = _span_ends(labels) if config.head == "span" else labels != IGNORED
    return counted.sum(dtype=jnp.float32)


def totals(
    params: Params,
    config: Config,
    batch: Batch,
    *,
    label_smoothing: float = 0.0,
    dropout_key: Array | None = None,
    remat: bool = False,
    backend: Backend = PLAIN,
) -> Totals:
    body_key, head_key = split_key(dropout_key, 2)
    hidden = final_states(
        params,
        config,
        batch.source,
        batch.target,
        dropout_key=body_key,
        remat=remat,
        backend=backend,
    )
    if config.head == "span":
        losses, correct = _span_losses(
            heads.label_logits(params, config, hidden), batch, label_smoothing
        )
    elif config.head == "classifier":
        logits = heads.label_logits(params, config, hidden, head_key)
        losses, correct = _label_losses(logits, batch.labels, label_smoothing)
    elif config.scores_tokens:
        logits = heads.token_logits(params, config, hidden, backend)
        losses, correct = _label_losses(logits, batch.labels, label_smoothing)
    else:
        raise JaxbartError("The model has no head, and so no loss; set head in its config.")
    return Totals(losses.sum(), correct.sum(dtype=jnp.float32), count_labels(config, batch.labels))


def loss(
    params: Params,
    config: Config,
    batch: Batch,
    *,
    label_smoothing: float = 0.0,
    dropout_key: Array | None = None,
) -> Float[Array, ""]:
    """The mean over all the batch's labels, so a long target weighs more than a short one."""
    found = totals(params, config, batch, label_smoothing=label_smoothing, dropout_key=dropout_key)
    return found.loss / jnp.maximum(found.labels, 1)


def example_losses(params: Params, config: Config, batch: Batch) -> Float[Array, " batch"]:
    """Each row's own mean loss."""
    return jax.vmap(lambda row: loss(params, config, row))(batch)


def _label_losses(
    logits: Float[Array, "*rows label"], labels: Int[Array, "*rows"], smoothing: float
) -> tuple[Array, Array]:
    """-Σ q log p, where q gives the label 1 - smoothing and spreads the rest evenly."""
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    expected = (logits * (is_label * (1 - smoothing) + smoothing / logits.shape[-1])).sum(-1)
    losses = jnp.where(labels != IGNORED, jax.nn.logsumexp(logits, -1) - expected, 0)
    return losses, logits.argmax(-1) == labels


def _span_ends(labels: Int[Array, "*rows"]) -> Bool[Array, "*rows 2"]:
    return jnp.maximum(labels, 0)[..., None] & jnp.array([SPAN_START, SPAN_END]) > 0


def _span_losses(
    logits: Float[Array, "*batch length 2"], batch: Batch, smoothing: float
) -> tuple[Array, Array]:
    """A start or an end competes with the other tokens of its own example."""
    rivals = batch.last.sees(batch.last).dense(logits.shape[-2], logits.shape[-2])[..., None]
    scores = jnp.where(rivals, logits[..., None, :, :], jnp.finfo(logits.dtype).min)
    mean = jnp.where(rivals, scores, 0).sum(-2) / jnp.maximum(rivals.sum(-2), 1)
    losses = jax.nn.logsumexp(scores, -2) - (1 - smoothing) * logits - smoothing * mean
    marked = _span_ends(batch.labels)
    return jnp.where(marked, losses, 0), marked & (logits == scores.max(-2))
