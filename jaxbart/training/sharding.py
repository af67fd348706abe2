"""Where the rows of a batch and the parts of the state go, over every device of every process."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jaxbart.config import Config
from jaxbart.layers.head_order import HeadOrder, place
from jaxbart.layers.transformer import as_model
from jaxbart.sharding import DATA, TENSOR, Strategy, lay_out, put
from jaxbart.training.step.freezing import Frozen
from jaxbart.training.step.losses import Teacher
from jaxbart.training.step.update import TrainState


def on_host() -> AbstractContextManager[Any]:
    """Make arrays in the host's memory, which holds a model that no single device can."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves out the CPU.
        return nullcontext()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Interleaved:
    """The frozen weights, if any, of a state whose fused weights are in `order`."""

    frozen: Frozen | None
    config: Config = field(metadata={"static": True})
    order: HeadOrder = field(metadata={"static": True})

    def attach(self, trained: Any, dropout_key: jax.Array | None) -> Any:
        weights = trained if self.frozen is None else self.frozen.attach(trained, dropout_key)
        return self.order.mark(as_model(weights, self.config))

    def merge(self, trained: Any) -> Any:
        trained, frozen = self.order.restore((trained, self.frozen))
        return trained if frozen is None else frozen.merge(trained)


class Placement:
    """Puts a run's arrays where `jaxbart.sharding` lays them out.

    Given the `weights`, tensor sharding interleaves the rows of the fused ones. Then every step
    needs the result of `put_frozen`, and checkpoints need `order.restore(state)`.
    """

    def __init__(
        self,
        config: Config,
        strategy: Strategy = "data",
        tensor_devices: int | None = None,
        weights: Any = None,
    ) -> None:
        self._layout = layout = lay_out(config, strategy, tensor_devices=tensor_devices)
        self._mesh, self._by_row, self.replicated = layout.mesh, layout.rows, layout.replicated
        self.of_state = layout.shardings
        self.row_shares, shards = self._mesh.shape[DATA], self._mesh.shape[TENSOR]
        self.state_shares = self._mesh.size if strategy == "full" else shards
        self.order = HeadOrder()
        if weights is not None and shards > 1:
            self.order = HeadOrder.of(as_model(weights, config), shards)

    def new_state(
        self, params: Any, optimizer: optax.GradientTransformation, seed: int
    ) -> TrainState:
        """Each part of the optimiser's state is made where it belongs, and is never whole."""

        def create(params: Any) -> TrainState:
            return TrainState.create(params, optimizer, jax.random.key(seed))

        shardings = self.of_state(jax.eval_shape(create, params))
        return jax.jit(create, out_shardings=shardings, donate_argnums=0)(self.put_state(params))

    def put_state[Tree](self, state: Tree) -> Tree:
        return jax.tree.map(put, self.order.interleave(state), self.of_state(state))

    def put_frozen(self, frozen: Frozen | None) -> Frozen | None:
        frozen = self.put_state(frozen)
        return (
            _Interleaved(frozen, self._layout.config, self.order) if self.order.weights else frozen
        )

    def put_teacher(self, teacher: Teacher | None) -> Teacher | None:
        if teacher is None:
            return None
        layout = replace(self._layout, config=teacher.config)
        return replace(teacher, params=place(teacher.model, layout))

    def own_rows(self, rows: int) -> list[int]:
        """Those of a batch that this process's devices hold."""
        parts = self._by_row.addressable_devices_indices_map((rows,)).values()
        return sorted({row for part in parts if part for row in range(rows)[part[0]]})

    def put_batch[Tree](self, own: Tree, rows: int) -> Tree:
        """A whole batch of `rows`, from each process's `own` rows."""

        def put_rows(array: np.ndarray) -> jax.Array:
            shape = (rows, *array.shape[1:])
            return jax.make_array_from_process_local_data(self._by_row, array, shape)

        return jax.tree.map(put_rows, own)

    def by_device(self, value: int) -> jax.Array:
        """An entry for each device, which holds the `value` of that device's process."""
        sharding = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        return put(np.full(self._mesh.size, value, np.int32), sharding)


def gathered[Tree](tree: Tree) -> Tree:
    """Whole arrays in this process's memory. Every process must call this."""
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.array, tree)
