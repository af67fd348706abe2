"""The train and eval steps, as pure functions. Put `jax.jit` around them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Int

from jaxbart.config import Config
from jaxbart.engine.examples import Batch
from jaxbart.errors import JaxbartError, require_choice
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import Transformer, as_model
from jaxbart.training.run.history import validation_name
from jaxbart.training.step.freezing import Frozen
from jaxbart.training.step.learner import Learner, LossFunction, loss_and_metrics, run_with_terms
from jaxbart.training.step.losses import Teacher, Terms, Totals, count_labels, part_of, weighted

ComputePrecision = Literal["float32", "bfloat16"]


class TrainState(NamedTuple):
    """Everything that `train_step` carries from one update to the next.

    Attributes:
        step: the number of updates so far.
        params: a dictionary of parameters, or a module.
        optimizer_state: Optax's state.
        key: a random key that never changes. Each step's dropout comes from it and from `step`.

    Examples:
        >>> state = TrainState.create({"bias": jnp.ones(2)}, adamw(0.1), jax.random.key(0))
        >>> int(state.step)
        0
    """

    step: Int[Array, ""]
    params: Any
    optimizer_state: optax.OptState
    key: Array

    @staticmethod
    def create(params: Any, optimizer: optax.GradientTransformation, key: Array) -> "TrainState":
        """The state before the first update.

        Args:
            params: a dictionary of parameters, or a module.
            optimizer: any Optax transformation.
            key: a random key, for dropout.
        """
        return TrainState(jnp.zeros((), jnp.int32), params, optimizer.init(params), key)


def _context(precision: ComputePrecision, **fields: Any) -> Context:
    require_choice("precision", precision, ("float32", "bfloat16"))
    return Context(dtype=precision, **fields)


def _attached(
    trained: Any, frozen: Frozen | None, config: Config, key: Array | None = None
) -> Transformer:
    return as_model(trained if frozen is None else frozen.attach(trained, key), config)


def _reference(first: Any, frozen: Frozen | None, config: Config) -> Transformer | None:
    """It shares the frozen weights, so with LoRA it takes next to no memory."""
    return None if first is None else _attached(first, frozen, config).for_inference()


def train_step(
    state: TrainState,
    batch: Batch,
    frozen: Frozen | None = None,
    teacher: Teacher | None = None,
    *,
    config: Config,
    optimizer: optax.GradientTransformation,
    label_smoothing: float = 0.0,
    accumulate: int = 1,
    precision: ComputePrecision = "float32",
    remat: bool = False,
    regression: bool = False,
    loss: LossFunction | None = None,
    objective: Any = None,
    reference: Any = None,
) -> tuple[TrainState, Terms]:
    """One update. Returns the new state, with the batch's `loss`, `grad_norm` and `labels`.

    The loss is per label of the whole batch, however `accumulate` or devices divide its rows. The
    metrics also hold each auxiliary loss that the layers sow, and those of your own `loss`.

    Args:
        state: from `TrainState.create`, or from the previous step.
        batch: padded or packed.
        frozen: the rest of the model, if `state.params` are only a part of it or its adapters.
        teacher: a model to distil.
        config: the architecture.
        optimizer: the Optax transformation that `state` was created with.
        label_smoothing: the probability that is spread over all labels.
        accumulate: how many micro-batches share the rows, to save memory.
        precision: of matrix multiplications and activations. The weights stay float32.
        remat: compute each layer again for the gradient, to save memory.
        regression: the labels are real numbers, and the loss is the squared error.
        loss: `loss(model, batch, key)` returns the loss and a dictionary of metrics.
        objective: an `Objective`, whose loss takes the place of the cross-entropy.
        reference: what `state.params` were at first, for an objective that needs that.

    Examples:
        >>> params, optimizer = jaxbart.functional.init(tiny, jax.random.key(0)), adamw(0.01)
        >>> state = TrainState.create(params, optimizer, jax.random.key(1))
        >>> batch = seq2seq_batch(tiny, [[5, 6, 7]], [[8, 9, 2]], start_token=0)
        >>> state, metrics = train_step(state, batch, config=tiny, optimizer=optimizer)
        >>> int(state.step), int(metrics["labels"])
        (1, 3)
    """
    if len(batch.labels) % accumulate:
        raise JaxbartError(f"accumulate ({accumulate}) must divide the {len(batch.labels)} rows.")
    count = objective.count if objective else lambda batch: count_labels(config, batch.labels)
    labels, has_dropout = count(batch), objective is None or objective.uses_dropout
    first = _reference(reference, frozen, config)
    key = jax.random.fold_in(state.key, state.step)

    def measure(trained: Any, part: Batch, key: Array) -> tuple[Array, Terms]:
        module = _attached(trained, frozen, config, key if has_dropout else None)
        settings = (label_smoothing, regression, teacher, objective, has_dropout, first)
        model = Learner(module, _context(precision, remat=remat), *settings)
        metrics = loss_and_metrics(model, part, key, loss)
        return metrics["loss"], metrics

    def add_part(sums: Any, index: Array) -> tuple[Any, Terms]:
        part = part_of(batch, index, accumulate)
        found = jax.grad(measure, has_aux=True)(state.params, part, jax.random.fold_in(key, index))
        gradients, metrics = weighted(found, count(part) / jnp.maximum(labels, 1))
        return optax.tree.add(sums, gradients), metrics

    if accumulate == 1:
        gradients, metrics = jax.grad(measure, has_aux=True)(state.params, batch, key)
    else:
        zeros = optax.tree.zeros_like(state.params)
        gradients, by_part = lax.scan(add_part, zeros, jnp.arange(accumulate))
        metrics = jax.tree.map(jnp.sum, by_part)
    params, optimizer_state = apply_optimizer(
        optimizer,
        state.optimizer_state,
        state.params,
        gradients,
        metrics["loss"],
        lambda params: measure(params, batch, key)[0],
    )
    metrics |= {"grad_norm": optax.tree.norm(gradients), "labels": jnp.asarray(labels)}
    return TrainState(state.step + 1, params, optimizer_state, state.key), metrics


def apply_optimizer(
    optimizer: optax.GradientTransformation,
    state: optax.OptState,
    params: Any,
    gradients: Any,
    loss: Array,
    loss_of: Callable[[Any], Array],
) -> tuple[Any, optax.OptState]:
    """The new weights and state. A line search or a schedule may ask for the loss too."""
    update = optax.with_extra_args_support(optimizer).update
    updates, state = update(gradients, state, params, value=loss, grad=gradients, value_fn=loss_of)
    return optax.apply_updates(params, updates), state


def eval_step(
    params: Any,
    batch: Batch,
    frozen: Frozen | None = None,
    *,
    config: Config,
    precision: ComputePrecision = "float32",
    regression: bool = False,
) -> Totals:
    """The summed `loss`, without dropout, and how many of the `labels` are `correct`.

    Args:
        params: a dictionary of parameters, or a module.
        batch: padded or packed.
        frozen: the rest of the model, if `params` are only a part of it or its adapters.
        config: the architecture.
        precision: of matrix multiplications and activations.
        regression: the labels are real numbers, and the loss is the squared error.

    Examples:
        >>> params = jaxbart.functional.init(tiny, jax.random.key(0))
        >>> batch = seq2seq_batch(tiny, [[5, 6, 7]], [[8, 9, 2]], start_token=0)
        >>> totals = eval_step(params, batch, config=tiny)
        >>> round(float(totals.loss / totals.labels), 1)
        2.7
    """
    module = _attached(params, frozen, config)
    return Learner(module.ignoring_sown(), _context(precision), regression=regression).totals(batch)


def validation_step(
    params: Any,
    batch: Batch,
    frozen: Frozen | None,
    reference: Any = None,
    *,
    config: Config,
    precision: ComputePrecision,
    regression: bool,
    loss: LossFunction | None,
    objective: Any = None,
) -> Terms:
    """The objective's loss and metrics, auxiliary losses and a user's `loss`, all as sums."""
    module = _attached(params, frozen, config)
    first = _reference(reference, frozen, config)
    model = Learner(module, _context(precision), 0, regression, None, objective, False, first)
    (found, own), means = run_with_terms(lambda model: (model.totals(batch), model._metrics), model)
    if loss:
        means |= loss_and_metrics(model, batch, jax.random.key(0), loss)
        means["custom_loss"] = means.pop("loss")
    means = {validation_name(name): x for name, x in means.items() if name not in own}
    means |= {f"valid_{name}": x for name, x in own.items()}
    sums = {"valid_loss": found.loss, "labels": found.labels}
    if not (regression or (objective and objective.has_own_loss)):
        sums["valid_accuracy"] = found.correct
    return sums | weighted(means, found.labels)


def predict_step(
    params: Any,
    batch: Batch,
    frozen: Frozen | None = None,
    *,
    config: Config,
    precision: ComputePrecision = "float32",
) -> tuple[Array, Array, Array]:
    """For each token: its labels, the predicted ones in the same form, and its example's number."""
    model, context = _attached(params, frozen, config).ignoring_sown(), _context(precision)
    hidden = model.final_states(batch.source, batch.target, context)
    logits = model.logits(model.pool(hidden, batch.last), context)
    predicted = logits > 0 if batch.labels.ndim == logits.ndim else logits.argmax(-1)
    return batch.labels, predicted, batch.last.examples
