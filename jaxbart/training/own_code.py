"""A user's own module, optimizer and loss: what they replace, and how a run recognises them.

A run's folder holds only descriptions of them. Nothing in it is ever imported or run.
"""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxbart.errors import JaxbartError, require
from jaxbart.nn.models import Transformer, check_model
from jaxbart.storage import first_difference
from jaxbart.training.objectives import objective_for
from jaxbart.training.recipe import Recipe
from jaxbart.training.step.learner import LossFunction
from jaxbart.training.step.optimizers import optimizer_for
from jaxbart.training.step.update import apply_optimizer

type Optimizer = (
    optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
)


@dataclass(frozen=True)
class OwnCode:
    """The arguments of `train` that are code. `module` may be a function of the config."""

    module: Any = None
    optimizer: Optimizer | None = None
    loss: LossFunction | None = None

    @property
    def builds_module(self) -> bool:
        return callable(self.module) and not isinstance(self.module, Transformer)

    @property
    def follows_schedule(self) -> bool:
        return not isinstance(self.optimizer, optax.GradientTransformation)

    def check(self, recipe: Recipe) -> None:
        """Refuse the settings that this code would leave without effect."""
        if self.module is None or self.builds_module:
            recipe.require_start()
        else:
            check_model(self.module)
        if self.module is not None:
            recipe.refuse("not for a module, whose layers you adapt yourself", "lora_rank")
        if self.optimizer is not None:
            names = ("optimizer", "weight_decay", "adam_beta2", "clip_norm")
            recipe.refuse("for the built-in optimizers, and yours is used as it is", *names)
        if not self.follows_schedule:
            names = ("learning_rate", "schedule", "warmup_steps", "decay_power")
            recipe.refuse("for an optimizer that is given as a function of the schedule", *names)
        self.optimizer_for(recipe, _any_schedule)
        require(self.loss is None or callable(self.loss), "loss", self.loss, "a function")
        if recipe.metric == "custom_loss" and recipe.task == "reward":
            raise JaxbartError("A run on rewards validates only by sampling; leave out metric.")
        if recipe.metric == "custom_loss" and self.loss is None:
            raise JaxbartError("metric=custom_loss needs training.train(recipe, loss=FUNCTION).")

    def optimizer_for(self, recipe: Recipe, schedule: optax.Schedule) -> Any:
        if self.optimizer is None:
            return optimizer_for(recipe, schedule)
        made = self.optimizer(schedule) if callable(self.optimizer) else self.optimizer
        expected = "an Optax transformation, or a function from the schedule to one"
        require(isinstance(made, optax.GradientTransformation), "optimizer", made, expected)
        return made

    def describe(self, recipe: Recipe, trained: Callable[[], Any]) -> dict[str, str]:
        """The optimizer and the loss, if they are the user's. `trained` gives the weights."""
        described = {} if self.loss is None else {"loss": describe_function(self.loss)}
        if recipe.objective is not None:
            described["objective"] = describe_function(objective_for(recipe))
        if self.optimizer is not None:
            optimizer = self.optimizer_for(recipe, _any_schedule)
            described["optimizer"] = _describe_optimizer(optimizer, trained())
            described["libraries"] = f"jax {jax.__version__}, optax {optax.__version__}"
        return described


def code_difference(*described: dict[str, str]) -> tuple[str, str, str] | None:
    """The first between two results of `OwnCode.describe`."""
    begun, given = (dict.fromkeys(("optimizer", "loss"), "the recipe's own") | x for x in described)
    if begun.get("libraries") != given.get("libraries"):
        # Other releases trace the same optimizer to another program, so only its state counts.
        for each in (begun, given):
            each["optimizer"] = each["optimizer"].partition(" #")[0]
    return first_difference(begun, given, lambda name: name == "libraries")


def describe_function(function: Any) -> str:
    """Its name, the plain values that are bound to it, and a digest of its source."""
    bound: dict[Any, Any] = {}
    while isinstance(function, functools.partial):
        bound, function = dict(enumerate(function.args)) | function.keywords | bound, function.func
    function, source = inspect.unwrap(function), ""
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        bound = {**variables.globals, **variables.nonlocals, **bound}
    elif not inspect.isclass(function):  # A method, or an object that can be called.
        bound = getattr(getattr(function, "__self__", function), "__dict__", {}) | bound
        function = function if inspect.ismethod(function) else type(function)
    with suppress(OSError, TypeError):  # Code that was typed at a prompt has no source.
        source = inspect.getsource(function)
    if function.__name__ == "<lambda>":  # Its source is the whole line that it stands on.
        source = repr([x for x in function.__code__.co_consts if not inspect.iscode(x)])
        source += repr((function.__code__.co_names, function.__defaults__))
    plain = sorted(f"{k}={x!r}" for k, x in bound.items() if isinstance(x, int | float | str))
    without_comments = re.sub(r"#.*|\s", "", source)
    return f"{function.__name__}({', '.join(plain)}) #{_digest(without_comments.encode())}"


def _describe_optimizer(optimizer: Any, params: Any) -> str:
    """The kinds of its state, and a digest of its update, which holds every hyperparameter."""
    state, kinds = jax.eval_shape(optimizer.init, params), dict[str, None]()

    def note_kind(node: Any) -> bool:
        kinds[type(node).__name__] = None
        return False

    jax.tree.leaves(state, is_leaf=note_kind)
    names = [x.removesuffix("State") for x in kinds if x.endswith("State") and x != "EmptyState"]

    def first_update(params: Any, gradients: Any, loss: jax.Array) -> Any:
        state = optimizer.init(params)
        return apply_optimizer(optimizer, state, params, gradients, loss, lambda _: loss)

    traced = jax.make_jaxpr(first_update)(params, params, np.float32(0))
    program = re.sub(r"0x[0-9a-f]+", "", str(traced)).encode()
    constants = [x for x in traced.consts if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
    digest = _digest(b"".join([program, *(np.asarray(x).tobytes() for x in constants)]))
    return f"{'+'.join(names) or 'stateless'} #{digest}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _any_schedule(step: Any) -> Any:
    """Stands in for the run's schedule, which changes when the run is extended."""
    return 1 / (step + 1)
