"""Where the rows of a batch and the parts of the state go, over every device of every process."""

from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbart.errors import JaxbartError
from jaxbart.recipe import Recipe
from jaxbart.training.steps import TrainState

_AXIS = "devices"


def join_processes(recipe: Recipe) -> None:
    if recipe.coordinator and not jax.distributed.is_initialized():
        try:
            jax.distributed.initialize(recipe.coordinator, recipe.processes, recipe.process_id)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise JaxbartError(
                f"Could not join the other processes ({cause}); check --coordinator."
            ) from None


class Placement:
    """Rows are always split. The state is copied to each device or, with `full`, split as well."""

    def __init__(self, full: bool) -> None:
        self._mesh, self._full = Mesh(np.array(jax.devices()), (_AXIS,)), full
        self.devices = self._mesh.size
        self.replicated = NamedSharding(self._mesh, PartitionSpec())

    def of_state(self, state: Any) -> Any:
        def split_longest_axis(array: Any) -> NamedSharding:
            sizes = [size * (size % self.devices == 0) for size in np.shape(array)]
            if not (self._full and any(sizes)):
                return self.replicated
            return NamedSharding(self._mesh, PartitionSpec(*[None] * int(np.argmax(sizes)), _AXIS))

        return jax.tree.map(split_longest_axis, state)

    def new_state(
        self, params: Any, optimizer: optax.GradientTransformation, seed: int
    ) -> TrainState:
        """Each part of the optimiser's state is made where it belongs, and is never whole."""

        def create(params: Any) -> TrainState:
            return TrainState.create(params, optimizer, jax.random.key(seed))

        shardings = self.of_state(jax.eval_shape(create, params))
        return jax.jit(create, out_shardings=shardings, donate_argnums=0)(self.put_state(params))

    def put_state[Tree](self, state: Tree) -> Tree:
        return jax.tree.map(_put, state, self.of_state(state))

    def put_batch[Tree](self, batch: Tree) -> Tree:
        by_row = NamedSharding(self._mesh, PartitionSpec(_AXIS))
        return jax.tree.map(lambda array: _put(array, by_row), batch)


def _put(array: Any, sharding: NamedSharding) -> jax.Array:
    """Every process has the whole array, and gives its own devices a copy of their parts."""
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, lambda part: np.array(whole[part]))
