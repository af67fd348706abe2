"""A batch's loss, for every head. It is summed over tokens, so any split of a batch adds up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbart.config import Config
from jaxbart.engine.examples import IGNORED, Batch, Example, continued, pad_examples, teacher_forced
from jaxbart.errors import JaxbartError, is_integer, is_list_of, require
from jaxbart.functional.dropout import split_key
from jaxbart.functional.params import Params
from jaxbart.layers.context import Context
from jaxbart.layers.tokens import check_ids
from jaxbart.layers.transformer import Transformer, as_model
from jaxbart.training.step import criteria
from jaxbart.training.step.chunks import in_chunks, sum_over_chunks

LOGITS_AT_ONCE = 2**25  # On each device: 128 MB, or 667 tokens of BART's vocabulary.

Terms = dict[str, Float[Array, ""]]


class Totals(NamedTuple):
    """Sums over a batch's labels."""

    loss: Float[Array, ""]
    correct: Float[Array, ""]
    labels: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Teacher:
    """A model whose logits make up `weight` of the loss."""

    params: Any
    config: Config = field(metadata={"static": True})
    weight: float = field(metadata={"static": True})
    temperature: float = field(metadata={"static": True})
    # Its encoder is the student's frozen one, which then runs once for both, without dropout.
    shares_encoder: bool = field(default=False, metadata={"static": True})

    @property
    def model(self) -> Transformer:
        return as_model(self.params, self.config)


def seq2seq_batch(
    config: Config,
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    start_token: int,
    *,
    shape: tuple[int, int, int] | None = None,
) -> Batch:
    """A padded batch for teacher forcing, with one example in each row.

    Args:
        config: the architecture, against which the ids are checked.
        sources: the ids of each source, with its special tokens.
        targets: the ids of each target, with its special tokens.
        start_token: the decoder's first input. A decoder alone reads its source instead.
        shape: the rows, the source length and the target length to pad to. A step compiles once
            for each shape. By default it is the smallest that holds the examples.

    Examples:
        >>> batch = seq2seq_batch(tiny, [[5, 6, 2]], [[8, 2]], 0, shape=(2, 4, 3))
        >>> batch.target.ids.tolist(), batch.labels.tolist()
        ([[0, 8, 0], [0, 0, 0]], [[8, 2, -100], [-100, -100, -100]])
    """
    examples = seq2seq_examples(config, sources, targets, start_token)
    needed = (len(examples), max(map(len, sources)), max(map(len, targets)))
    if shape is not None:
        is_shape = is_list_of(shape, is_integer) and len(shape) == 3
        require(
            is_shape and all(np.greater_equal(shape, needed)), "shape", shape, f"at least {needed}"
        )
        check_ids(np.zeros(max(shape[1:]), int), config, "The shape")
    rows, source, target = shape or needed
    if not config.has_encoder:
        return pad_examples(examples, rows, {"target": source + target - 1})
    return pad_examples(examples, rows, {"source": source, "target": target})


def seq2seq_examples(
    config: Config,
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    start_token: int,
) -> list[Example]:
    if not len(sources) == len(targets) > 0:
        raise JaxbartError(
            f"Give one target for each source, not {len(targets)} for {len(sources)}."
        )
    join = partial(teacher_forced, start_token=start_token) if config.has_encoder else continued
    examples = list(map(join, sources, targets))
    for index, example in enumerate(examples):
        for name, ids in example.items():
            ids = ids if config.has_encoder else [x for x in ids if x != IGNORED]
            side: Any = None if name == "source" else "decoder"
            check_ids(np.asarray(ids), config, f"The {name} of example {index}", side)
    return examples


def part_of(batch: Batch, index: Array, count: int) -> Batch:
    """Every `count`th row, so that each device has its share of each part."""
    return jax.tree.map(lambda x: jnp.reshape(x, (-1, count, *x.shape[1:]))[:, index], batch)


def weighted[Tree](found: Tree, share: Array) -> Tree:
    """A mean over a part with no labels may be 0 / 0, and must count for nothing."""
    return jax.tree.map(lambda x: jnp.where(share > 0, x * share, 0), found)


def with_terms[R](function: Callable[[Any], R], model: Transformer) -> tuple[R, Terms]:
    """`function(model)`, and the auxiliary losses that the model's layers sowed."""
    if type(model) is Transformer:  # Only Flax modules sow, and Flax is slow to import.
        return function(model), {}
    from jaxbart.nn.auxiliary import with_auxiliary_losses

    return with_auxiliary_losses(function, model)  # type: ignore[arg-type]


def count_labels(config: Config, labels: Array) -> Float[Array, ""]:
    if _are_real(labels):
        return criteria.has_values(labels).sum(dtype=jnp.float32)
    counted = criteria.span_ends(labels) if config.head == "span" else labels != IGNORED
    return counted.sum(dtype=jnp.float32)


def totals(
    model: Transformer,
    batch: Batch,
    context: Context,
    *,
    label_smoothing: float = 0.0,
    regression: bool = False,
    teacher: Teacher | None = None,
) -> Totals:
    """Labels with one real number for each output are for `regression`, or else multi-label."""
    config = model.config
    if config.head == "none":
        raise JaxbartError("The model has no head, and so no loss; set head in its config.")
    body_key, head_key = split_key(context.dropout_key, 2)
    source, no_dropout = batch.source, Context(dtype=context.dtype)
    is_encoded = bool(teacher and teacher.shares_encoder)
    if source and is_encoded:
        source = source._replace(ids=model.final_states(source, None, no_dropout))

    def states(model: Transformer, context: Context) -> Array:
        hidden = model.final_states(source, batch.target, context, is_encoded=is_encoded)
        return model.pool(hidden, batch.last)

    hidden = states(model, replace(context, dropout_key=body_key))
    taught = teacher and states(teacher.model, no_dropout)
    chunks, head_context = (
        _chunk_count(config, batch.labels, -1),
        replace(context, dropout_key=head_key),
    )
    if chunks > 1 and jax.eval_shape(
        lambda: with_terms(lambda x: x.logits(hidden, head_context), model)[1]
    ):
        chunks = 1  # The head sows an auxiliary loss, which is of all the tokens.

    def loss_of(hidden: Array, targets: Any) -> tuple[Array, Array]:
        labels, taught = targets
        own = model if chunks == 1 else model.ignoring_sown()  # A loop needs its own copy.
        logits = own.logits(hidden, head_context).astype(jnp.float32)
        if config.head == "span":
            examples = batch.last.examples
            losses, correct = criteria.span_cross_entropy(logits, labels, examples, label_smoothing)
        elif regression:
            losses, correct = criteria.squared_error(logits, labels)
        elif _are_real(labels):
            losses, correct = criteria.binary_cross_entropy(logits, labels, label_smoothing)
        else:
            losses, correct = criteria.cross_entropy(logits, labels, label_smoothing)
        if teacher:
            wanted = teacher.model.logits(taught, no_dropout)
            distance = criteria.divergence(logits, wanted, teacher.temperature)
            losses = (1 - teacher.weight) * losses + teacher.weight * distance * (labels != IGNORED)
        return losses.sum(), correct.sum(dtype=jnp.float32)

    if chunks == 1:
        found = loss_of(hidden, (batch.labels, taught))
    else:  # Along the length, so that each device has its share of each chunk.
        axis = batch.labels.ndim - 1
        sliced = jax.tree.map(lambda x: in_chunks(x, axis, chunks), (hidden, taught))
        labels = in_chunks(batch.labels, axis, chunks, IGNORED)
        found = sum_over_chunks(loss_of, sliced[0], (labels, sliced[1]))
    return Totals(*found, count_labels(config, batch.labels))


def label_log_probs(
    model: Transformer, hidden: Array, labels: Array, context: Context, temperature: float
) -> Array:
    """For `[rows, length, ...]` labels. The logits are made a slice at a time, and made again."""
    of = partial(_log_probs, context, temperature)
    if (chunks := _chunk_count(model.config, labels, 1)) == 1:
        return of(model, hidden, labels)
    sliced = in_chunks(hidden, 1, chunks), in_chunks(labels, 1, chunks, IGNORED)
    found = jax.lax.map(jax.checkpoint(lambda x: of(model.ignoring_sown(), *x)), sliced)
    rows, length, *others = labels.shape
    return jnp.moveaxis(found, 0, 1).reshape(rows, -1, *others)[:, :length]


def sum_over_labels(
    function: Callable[..., tuple[Array, Array]],
    arrays: Sequence[Array],
    model: Transformer,
    hidden: Array,
    labels: Array,
    context: Context,
    temperature: float,
) -> tuple[Array, Array]:
    """The sums of `function(label_log_probs, *arrays)`: a loss, and a number with no gradient.

    Since the loss is of each label alone, the logits are made only once.
    """
    chunks = _chunk_count(model.config, labels, 1)

    def of_slice(hidden: Array, targets: Any) -> tuple[Array, Array]:
        own = model if chunks == 1 else model.ignoring_sown()
        found = function(_log_probs(context, temperature, own, hidden, targets[0]), *targets[1:])
        return found[0].sum(), found[1].sum()

    if chunks == 1:
        return of_slice(hidden, (labels, *arrays))
    targets = in_chunks(labels, 1, chunks, IGNORED), *(in_chunks(x, 1, chunks) for x in arrays)
    return sum_over_chunks(of_slice, in_chunks(hidden, 1, chunks), targets)


def _log_probs(
    context: Context, temperature: float, model: Transformer, hidden: Array, labels: Array
) -> Array:
    logits = model.logits(hidden, context).astype(jnp.float32) / temperature
    return -criteria.cross_entropy(logits, labels, 0.0)[0]


def loss(
    params: Params | Transformer,
    config: Config,
    batch: Batch,
    *,
    label_smoothing: float = 0.0,
    dropout_key: Array | None = None,
) -> Float[Array, ""]:
    """The mean cross-entropy of all the batch's labels, so that long targets weigh more.

    Args:
        params: a dictionary of parameters, or a module. Any auxiliary losses that a module's layers
            sow are added.
        config: the architecture.
        batch: padded or packed.
        label_smoothing: the probability that is spread over all labels.
        dropout_key: a random key. Without one, there is no dropout.

    Examples:
        >>> params = jaxbart.functional.init(tiny, jax.random.key(0))
        >>> batch = seq2seq_batch(tiny, [[5, 6, 7]], [[8, 9, 2]], start_token=0)
        >>> round(float(loss(params, tiny, batch)), 1)  # Untrained, it is near log(16).
        2.7
    """
    context = Context(dropout_key=dropout_key)
    found, terms = with_terms(
        lambda model: totals(model, batch, context, label_smoothing=label_smoothing),
        as_model(params, config),
    )
    return found.loss / jnp.maximum(found.labels, 1) + sum(terms.values())


def example_losses(
    params: Params | Transformer, config: Config, batch: Batch
) -> Float[Array, " batch"]:
    """The mean loss of each row of a batch.

    Args:
        params: a dictionary of parameters, or a module.
        config: the architecture.
        batch: with one example in each row, as from `seq2seq_batch`.

    Examples:
        >>> params = jaxbart.functional.init(tiny, jax.random.key(0))
        >>> batch = seq2seq_batch(tiny, [[5, 6], [7]], [[8, 2], [2]], start_token=0)
        >>> jax.jit(example_losses, static_argnums=1)(params, tiny, batch).shape
        (2,)
    """
    return jax.vmap(lambda row: loss(params, config, row))(batch)


def _are_real(labels: Array) -> bool:
    return bool(jnp.issubdtype(labels.dtype, jnp.floating))


def _chunk_count(config: Config, labels: Array, axis: int) -> int:
    if not config.scores_tokens:
        return 1
    length, logits = labels.shape[axis], labels.size * config.vocab_size
    chunks = math.ceil(logits / (LOGITS_AT_ONCE * jax.device_count()))
    return math.ceil(length / math.ceil(length / chunks))  # So that none is wholly padding.
