"""The train and eval steps, as pure functions. Put `jax.jit` around them."""

import operator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxbart.config import Config
from jaxbart.engine.examples import Batch
from jaxbart.errors import JaxbartError, require_choice
from jaxbart.functional.activations import activate
from jaxbart.functional.backend import Backend
from jaxbart.training.lora import Frozen, attach
from jaxbart.training.losses import Totals, count_labels, totals

ComputePrecision = Literal["float32", "bfloat16"]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: Any
    optimizer_state: optax.OptState
    key: Array  # Never changes: each step's dropout comes from it and the step's number.

    @staticmethod
    def create(params: Any, optimizer: optax.GradientTransformation, key: Array) -> "TrainState":
        return TrainState(jnp.zeros((), jnp.int32), params, optimizer.init(params), key)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainingBackend(Backend):
    """Products in `precision` over float32 weights, adapters, and rematerialised layers."""

    def linear(self, params: Any, x: Array, activation: Any = None) -> Array:
        if "up" not in params:
            return super().linear(params, x, activation)
        down = super().linear({"weight": params["down"]}, x)
        return activate(
            super().linear(params, x) + super().linear({"weight": params["up"]}, down), activation
        )


def train_step(
    state: TrainState,
    batch: Batch,
    frozen: Frozen | None = None,
    *,
    config: Config,
    optimizer: optax.GradientTransformation,
    label_smoothing: float = 0.0,
    accumulate: int = 1,
    precision: ComputePrecision = "float32",
    remat: bool = False,
) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
    """One update. Returns the new state, with the batch's `loss`, `grad_norm` and `labels`.

    The loss is per label of the whole batch, however `accumulate` or devices divide its rows.
    With `frozen` weights, `state.params` are their LoRA adapters.
    """
    require_choice("precision", precision, ("float32", "bfloat16"))
    if len(batch.labels) % accumulate:
        raise JaxbartError(f"accumulate ({accumulate}) must divide the {len(batch.labels)} rows.")
    labels, backend = count_labels(config, batch.labels), TrainingBackend(compute_dtype=precision)
    key = jax.random.fold_in(state.key, state.step)

    @jax.value_and_grad
    def share_of_loss(trained: Any, part: Batch, key: Array) -> Array:
        params = trained if frozen is None else attach(frozen, trained)
        found = totals(
            params,
            config,
            part,
            label_smoothing=label_smoothing,
            dropout_key=key,
            remat=remat,
            backend=backend,
        )
        return found.loss / jnp.maximum(labels, 1)

    def add_part(sums: Any, index: Array) -> tuple[Any, None]:
        # Every nth row, so that each device has its share of each part.
        part = jax.tree.map(lambda x: x.reshape(-1, accumulate, *x.shape[1:])[:, index], batch)
        found = share_of_loss(state.params, part, jax.random.fold_in(key, index))
        return jax.tree.map(operator.add, sums, found), None

    if accumulate == 1:
        loss, gradients = share_of_loss(state.params, batch, key)
    else:
        batch, zeros = jax.tree.map(jnp.asarray, batch), optax.tree.zeros_like(state.params)
        (loss, gradients), _ = lax.scan(add_part, (jnp.zeros(()), zeros), jnp.arange(accumulate))
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.params)
    params = optax.apply_updates(state.params, updates)
    metrics = {"loss": loss, "grad_norm": optax.tree.norm(gradients), "labels": labels}
    return TrainState(state.step + 1, params, optimizer_state, state.key), metrics


def eval_step(
    params: Any,
    batch: Batch,
    frozen: Frozen | None = None,
    *,
    config: Config,
    precision: ComputePrecision = "float32",
) -> Totals:
    """The summed `loss`, without dropout, and how many of the `labels` are `correct`."""
    params = params if frozen is None else attach(frozen, params)
    return totals(params, config, batch, backend=TrainingBackend(compute_dtype=precision))
