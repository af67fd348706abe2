"""The optimizers and their learning-rate schedules. A schedule's first step is number 0."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxbart.config import Config
from jaxbart.training.recipe import Recipe
from jaxbart.training.step.freezing import dotted

_PAPERS_WARMUP = 4000


def transformer_schedule(
    d_model: int, warmup_steps: int = _PAPERS_WARMUP, *, peak: float | None = None
) -> optax.Schedule:
    """d_model^-0.5 · min(step^-0.5, step · warmup^-1.5) (Vaswani et al. 2017, section 5.3).

    Args:
        d_model: the model's width.
        warmup_steps: the step at which the learning rate is highest.
        peak: if given, the curve is scaled so that this is its highest value.

    Examples:
        >>> schedule = transformer_schedule(512, warmup_steps=100, peak=1.0)
        >>> [round(float(schedule(step)), 2) for step in (49, 99, 399)]
        [0.5, 1.0, 0.5]
    """
    warmup = max(warmup_steps, 1)
    top = peak or (d_model * warmup) ** -0.5
    return lambda step: top * jnp.minimum((step + 1) / warmup, (warmup / (step + 1)) ** 0.5)


def polynomial_schedule(
    peak: float, warmup_steps: int, steps: int, *, power: float = 1.0
) -> optax.Schedule:
    """Linear warm-up, and then polynomial decay to 0.

    Args:
        peak: the learning rate at the end of the warm-up.
        warmup_steps: the length of the warm-up.
        steps: the step at which the learning rate reaches 0.
        power: of the decay; 1 is linear.

    Examples:
        >>> schedule = polynomial_schedule(1.0, warmup_steps=10, steps=110)
        >>> [round(float(schedule(step)), 2) for step in (4, 10, 60, 110)]
        [0.5, 1.0, 0.5, 0.0]
    """
    decay = optax.polynomial_schedule(peak, 0, power, max(steps - warmup_steps, 1), warmup_steps)
    return lambda step: decay(step) * jnp.minimum((step + 1) / max(warmup_steps, 1), 1)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.01,
    beta2: float = 0.98,
    clip_norm: float = 1.0,
) -> optax.GradientTransformation:
    """AdamW (Loshchilov and Hutter 2019), with no weight decay on biases and norms.

    Args:
        learning_rate: a number or a schedule.
        weight_decay: is multiplied by the learning rate.
        beta2: the decay rate of the second moment.
        clip_norm: the largest norm of the whole gradient; 0 is no limit.

    Examples:
        >>> optimizer, params = adamw(0.1), {"bias": jnp.ones(2)}
        >>> updates, _ = optimizer.update(params, optimizer.init(params), params)
        >>> print(updates["bias"].round(3))
        [-0.1 -0.1]
    """
    return optax.chain(
        _clip_by_norm(clip_norm),
        optax.adamw(learning_rate, b2=beta2, weight_decay=weight_decay, mask=_are_matrices),
    )


def adafactor(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.01, clip_norm: float = 1.0
) -> optax.GradientTransformation:
    """Adafactor (Shazeer and Stern 2018), which stores a row and a column for each matrix.

    Updates are not scaled by the size of the weights, so AdamW's learning rates suit it.

    Args:
        learning_rate: a number or a schedule.
        weight_decay: is multiplied by the learning rate, and spares biases and norms.
        clip_norm: the largest norm of the whole gradient; 0 is no limit.

    Examples:
        >>> state = jax.eval_shape(adafactor(0.1).init, {"weight": jnp.ones((128, 256))})
        >>> max(array.size for array in jax.tree.leaves(state))
        256
    """
    # `optax.adafactor` would not multiply the weight decay by the learning rate.
    return optax.chain(
        _clip_by_norm(clip_norm),
        optax.scale_by_factored_rms(),
        optax.clip_by_block_rms(1.0),
        optax.add_decayed_weights(weight_decay, _are_matrices),
        optax.scale_by_learning_rate(learning_rate),
    )


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.01,
    beta2: float = 0.98,
    clip_norm: float = 1.0,
) -> optax.GradientTransformation:
    """Muon (Jordan et al. 2024) for the matrices of the layers, and AdamW for all other weights.

    Muon's updates are scaled to the size of AdamW's (Liu et al. 2025), so one learning rate serves
    both.

    Args:
        learning_rate: a number or a schedule.
        weight_decay: is multiplied by the learning rate, and spares biases and norms.
        beta2: the decay rate of AdamW's second moment.
        clip_norm: the largest norm of the whole gradient; 0 is no limit.

    Examples:
        >>> state = jax.eval_shape(muon(0.1).init, {"layers": [{"weight": jnp.ones((4, 8))}]})
        >>> [x.shape for x in jax.tree.leaves(state) if x.ndim == 2]  # AdamW would keep two.
        [(4, 8)]
    """

    def label(key_path: Any, weight: Any) -> str:
        path = dotted(key_path)
        is_hidden = weight.ndim == 2 and "layers" in path and "relative_bias" not in path
        return "muon" if is_hidden else "adamw"

    optimizers = {
        "muon": optax.contrib.muon(learning_rate, weight_decay=weight_decay, consistent_rms=0.2),
        "adamw": adamw(learning_rate, weight_decay=weight_decay, beta2=beta2, clip_norm=0),
    }
    return optax.chain(
        _clip_by_norm(clip_norm),
        optax.partition(optimizers, lambda params: jax.tree.map_with_path(label, params)),
    )


def _are_matrices(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def _clip_by_norm(largest: float) -> optax.GradientTransformation:
    """Multiply by a scale, which XLA fuses. The division in Optax's version stores a copy."""

    def clip(gradients: Any, _: Any) -> Any:
        return optax.tree.scale(
            largest / jnp.maximum(optax.tree.norm(gradients), largest), gradients
        )

    return optax.stateless(clip) if largest else optax.identity()


def schedule_for(recipe: Recipe, config: Config, steps: int, first_steps: int) -> optax.Schedule:
    """A run that has grown from `first_steps` to `steps` keeps the warm-up that it began with."""
    warmup, peak = recipe.warmup_steps, recipe.learning_rate
    if warmup is None:
        warmup = min(first_steps // 10, _PAPERS_WARMUP)
    if recipe.model and recipe.task in ("preference", "reward"):  # These only nudge a model.
        peak = peak or (5e-5 if recipe.lora_rank else 5e-6)
    elif recipe.task == "transcribe":  # With more, a few steps can make it mistake the language.
        peak = peak or (1e-4 if recipe.lora_rank else 1e-5)
    elif recipe.model:
        peak = peak or (5e-4 if recipe.lora_rank else 5e-5)
    if recipe.schedule == "inverse-sqrt":
        return transformer_schedule(config.d_model, warmup, peak=peak)
    power = recipe.decay_power if recipe.schedule == "polynomial" else 1.0
    peak = peak or min(0.25 / config.d_model, 2e-3)
    return polynomial_schedule(peak, warmup, steps, power=power)


def optimizer_for(recipe: Recipe, schedule: optax.Schedule) -> optax.GradientTransformation:
    shared = {"weight_decay": recipe.weight_decay, "clip_norm": recipe.clip_norm}
    if recipe.optimizer == "adafactor":
        return adafactor(schedule, **shared)
    kind = muon if recipe.optimizer == "muon" else adamw
    return kind(schedule, beta2=recipe.adam_beta2, **shared)
