"""The model as a loss function sees it, and the loss of a batch with all its named terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxbart.config import Config
from jaxbart.engine.examples import Batch
from jaxbart.errors import JaxbartError, require
from jaxbart.functional.dropout import split_key
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import Transformer
from jaxbart.training.run.history import STEP_METRICS
from jaxbart.training.step import alternatives, losses
from jaxbart.training.step.losses import Teacher, Terms, Totals, with_terms

LossFunction = Callable[["Learner", Batch, Array], tuple[Float[Array, ""], Mapping[str, Any]]]


@dataclass
class Learner:
    """What `loss(model, batch, key)` gets as its `model`.

    Its methods take packed batches, and follow the run's precision, freezing and `remat`. Each
    applies dropout if it is given a key, except during validation.

    Attributes:
        module: the model itself, for any of its layers.

    Examples:
        >>> def penalty(model, batch, key):
        ...     return (model.logits(batch, key) ** 2).mean(), {"width": model.config.d_model}
        >>> params, optimizer = jaxbart.functional.init(tiny, jax.random.key(0)), adamw(0.01)
        >>> state = TrainState.create(params, optimizer, jax.random.key(1))
        >>> batch = seq2seq_batch(tiny, [[5, 6, 7]], [[8, 9, 2]], start_token=0)
        >>> _, found = train_step(state, batch, config=tiny, optimizer=optimizer, loss=penalty)
        >>> int(found["width"])
        8
    """

    module: Transformer
    context: Context
    label_smoothing: float = 0.0
    regression: bool = False
    teacher: Teacher | None = None
    objective: Any = None
    is_training: bool = True
    reference_module: Transformer | None = None
    _has_used_own_loss: bool = field(init=False, default=False)
    _is_in_objective: bool = field(init=False, default=False)
    _metrics: Terms = field(init=False, default_factory=dict)  # The objective's.
    _terms: list[Terms] = field(init=False, default_factory=list)  # From inside loops.

    @property
    def config(self) -> Config:
        """The architecture."""
        return self.module.config

    @property
    def params(self) -> Any:
        """The weights, as nested dictionaries and lists."""
        return self.module.params

    @property
    def reference(self) -> "Learner":
        """The model as it was before the first step, frozen and without dropout."""
        if self.reference_module is None:
            raise JaxbartError(
                "The run keeps no reference model; set the objective's uses_reference."
            )
        return Learner(self.reference_module, replace(self.context, remat=False), is_training=False)

    def hidden_states(
        self, batch: Batch, key: Array | None = None
    ) -> Float[Array, "rows length model"]:
        """The final state of each token of `batch.last`.

        Args:
            batch: the batch that your loss was given.
            key: a random key, for dropout.
        """
        source, target = batch.source, batch.target
        if source and target and target.ids.ndim > target.examples.ndim:
            return alternatives.final_states(self.module, source, target, self._context(key))
        if not self.config.has_decoder:
            source, target = batch.last, None
        elif not self.config.has_encoder:
            source = None
        return self.module.final_states(source, target, self._context(key))

    def logits(self, batch: Batch, key: Array | None = None) -> Float[Array, "rows length out"]:
        """In float32, for each token of `batch.last`. They line up with `batch.labels`.

        Args:
            batch: the batch that your loss was given.
            key: a random key, for dropout.
        """
        if self.config.head == "none":
            raise JaxbartError("The model has no head, and so no logits; use its embeddings.")
        body_key, head_key = split_key(key, 2)
        hidden = self.module.pool(self.hidden_states(batch, body_key), batch.last)
        return self.module.logits(hidden, self._context(head_key)).astype(jnp.float32)

    def token_log_probs(
        self, batch: Batch, key: Array | None = None, temperature: float = 1.0
    ) -> Float[Array, "rows length"]:
        """The log-probability of each of `batch.labels`, and 0 where there is none.

        Args:
            batch: the batch that your loss was given.
            key: a random key, for dropout.
            temperature: divides the logits, as it does in sampling.
        """
        body_key, head_key = split_key(key, 2)
        hidden, context = self.hidden_states(batch, body_key), self._context(head_key)
        return losses.label_log_probs(self.module, hidden, batch.labels, context, temperature)

    def example_log_probs(
        self, batch: Batch, key: Array | None = None
    ) -> Float[Array, "rows examples"]:
        """Those summed over each example of each row. They line up with `extras["present"]`.

        Args:
            batch: the batch that your loss was given.
            key: a random key, for dropout.
        """
        count = batch.extras.get("present", batch.labels).shape[1]
        add_up = partial(jax.ops.segment_sum, num_segments=count + 1)
        return jax.vmap(add_up)(self.token_log_probs(batch, key), batch.last.examples)[:, 1:]

    def embeddings(self, batch: Batch, key: Array | None = None) -> Any:
        """For the task `embed`: a vector of length 1 for each source and for each target.

        Args:
            batch: the batch that your loss was given.
            key: a random key, for dropout.
        """
        if not hasattr(self.objective, "embeddings"):
            raise JaxbartError("Only the task embed has embeddings; pool the hidden_states.")
        return self.objective.embeddings(self, batch, key)

    def loss(self, batch: Batch, key: Array | None = None) -> Float[Array, ""]:
        """The task's own loss per label, with the run's label smoothing and teacher.

        Args:
            batch: the batch that your loss was given.
            key: a random key, for dropout.
        """
        found = self.totals(batch, key)
        return found.loss / jnp.maximum(found.labels, 1)

    def totals(self, batch: Batch, key: Array | None = None) -> Totals:
        """The task's summed `loss`, and how many of the `labels` are `correct`.

        Args:
            batch: the batch that your loss was given.
            key: a random key, for dropout.
        """
        self._has_used_own_loss = True
        if self.objective and self.objective.has_own_loss and not self._is_in_objective:
            self._is_in_objective = True  # So that its own calls of `loss` give the cross-entropy.
            mean, self._metrics = _checked(self.objective.loss(self, batch, key))
            self._is_in_objective, count = False, jnp.float32(self.objective.count(batch))
            return Totals(mean * count, self._metrics.get("accuracy", 0) * count, count)
        return losses.totals(
            self.module,
            batch,
            self._context(key),
            label_smoothing=self.label_smoothing,
            regression=self.regression,
            teacher=self.teacher,
        )

    def _context(self, key: Array | None) -> Context:
        return replace(self.context, dropout_key=key if self.is_training else None)


def run_with_terms[R](function: Callable[[Learner], R], model: Learner) -> tuple[R, Terms]:
    """`function(model)`, and the auxiliary losses that the layers sowed meanwhile."""

    def run(module: Transformer) -> tuple[R, list[Terms]]:
        own = replace(model, module=module)
        return function(own), own._terms

    (result, from_loops), terms = with_terms(run, model.module)
    for name, value in (item for found in from_loops for item in found.items()):
        terms[name] = terms.get(name, 0) + value
    _check_names(terms)
    return result, terms


def in_parts[R](
    function: Callable[[Learner, Batch, Array | None], R],
    model: Learner,
    batch: Batch,
    key: Array | None,
    count: int,
) -> R:
    """`function` of `count` parts of a batch, joined, for a loss that needs all rows at once.

    Each part is computed again for its gradient, which saves memory (Gao et al. 2021).
    """
    if count == 1:
        return function(model, batch, key)

    @jax.checkpoint
    def of_part(index: Array) -> tuple[R, Terms]:
        part = losses.part_of(batch, index, count)
        own_key = None if key is None else jax.random.fold_in(key, index)
        found, terms = run_with_terms(lambda model: function(model, part, own_key), model)
        return found, losses.weighted(terms, (part.labels >= 0).sum() / (batch.labels >= 0).sum())

    found, terms = lax.map(of_part, jnp.arange(count))
    model._terms.append(jax.tree.map(jnp.sum, terms))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)


def loss_and_metrics(model: Learner, batch: Batch, key: Array, loss: LossFunction | None) -> Terms:
    """The whole `loss`, each auxiliary loss that is part of it, and the metrics of a `loss`."""

    def run(model: Learner) -> tuple[Array, Terms]:
        if loss is None:
            return model.loss(batch, key), model._metrics
        found = _checked(loss(model, batch, key))
        if (model.label_smoothing or model.teacher) and not model._has_used_own_loss:
            raise JaxbartError(
                "label_smoothing and a teacher's logits are part of model.loss, which your loss "
                "does not call; call it, or leave them out."
            )
        return found[0], model._metrics | found[1]

    (value, metrics), terms = run_with_terms(run, model)
    for name in metrics.keys() & terms.keys():
        raise JaxbartError(f"{name} names both a metric and an auxiliary loss; rename one.")
    return {"loss": value + sum(terms.values()), **terms, **metrics}


def _checked(found: Any) -> tuple[Array, Terms]:
    if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping)):
        raise JaxbartError("Your loss must return the loss and a dictionary of metrics, or {}.")
    _check_names(found[1])
    for name, value in {"loss": found[0], **found[1]}.items():
        if shape := jnp.shape(value):
            raise JaxbartError(f"Your {name} has the shape {shape}; return one number, its mean.")
    return jnp.float32(found[0]), {name: jnp.float32(x) for name, x in found[1].items()}


def _check_names(named: Mapping[Any, Any]) -> None:
    for name in named:
        is_free = isinstance(name, str) and name not in STEP_METRICS and name[:6] != "valid_"
        require(is_free, "A metric's name", name, "one that the trainer does not log itself")
