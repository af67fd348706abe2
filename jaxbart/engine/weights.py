"""The one owner of a model's weights, which knows their precision and where their copies are."""

import collections
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from jaxbart.backends import divisible_backend, fastest_backend
from jaxbart.backends.profile import Profile, profile_for
from jaxbart.config import Config, Precision
from jaxbart.errors import require_choice
from jaxbart.functional.backend import Backend
from jaxbart.functional.linear import widen
from jaxbart.functional.network import Weights
from jaxbart.sharding import lay_out

if TYPE_CHECKING:
    from jaxbart.nn.models import Transformer

Sharding = Literal["data", "tensor"]


@dataclass(frozen=True, eq=False)
class Replica:
    """A model on one device, or divided among `shards` devices of which that is the first."""

    params: Any
    config: Config
    backend: Backend
    device: jax.Device
    shards: int = 1

    @property
    def profile(self) -> Profile:
        return profile_for(self.device.platform)

    def commit[Tree](self, state: Tree) -> Tree:
        """Tie a new state to the device, as later ones will be, so that they share programs."""
        return state if self.shards > 1 else jax.device_put(state, self.device)


def stored_type(weights: Weights) -> str:
    """The type that most of the weights are stored in."""
    counts = collections.Counter[str]()
    for leaf in jax.tree.leaves(weights):
        counts[leaf.dtype.name] += leaf.size
    return counts.most_common(1)[0][0]


def precision_of(weights: Weights) -> Precision:
    stored = stored_type(weights)
    return "int8" if stored == "int8" else "bfloat16" if stored == "bfloat16" else "float32"


def loading_for(sharding: Sharding) -> AbstractContextManager[Any]:
    """Weights that are to be divided wait on the host, since one device may not hold them."""
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave out the CPU.
        if sharding == "tensor":
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return nullcontext()


class WeightStore:
    """Weights as they were loaded, perhaps in 16 bits, and the Flax module over them.

    Once someone has the module, it is looked at before each use. An array that is still the one
    that it was given keeps its compact form and its copies on the devices.
    """

    def __init__(self, weights: Any, config: Config, sharding: Sharding = "data") -> None:
        require_choice("sharding", sharding, ("data", "tensor"))
        is_divided = sharding == "tensor" and jax.local_device_count() > 1
        self._layout = lay_out(config, sharding, jax.local_devices()) if is_divided else None
        self._config, self._sharding, self._lock = config, sharding, threading.RLock()
        self._current = weights
        self._module = None if isinstance(weights, Mapping) else weights
        self._last_seen: tuple[list[Any], Any] = ([], None)
        # These two are by an array's id, and hold that array so that no other takes its id.
        self._compact: dict[int, tuple[Any, Any]] = {}
        self._copies: dict[jax.Device, dict[int, tuple[Any, Any]]] = {}
        self._replicas: dict[jax.Device, Replica] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the weights, and places them again."""
        weights = self._current if self._module is None else self._module
        return WeightStore, (weights, self._config, self._sharding)

    @property
    def module(self) -> "Transformer":
        from jaxbart.nn.models import shape_for  # Late, since Flax is slow to import.

        # The first use may be inside a caller's jit, whose tracers must not be kept.
        with self._lock, jax.core.eval_context():
            if self._module is None:
                wide = self.widened()
                pairs = zip(jax.tree.leaves(wide), jax.tree.leaves(self._current), strict=True)
                self._compact = {id(pair[0]): pair for pair in pairs}
                self._module = shape_for(self._config).from_params(self._config, wide)
                self._last_seen = jax.tree.flatten(self._module)
            return self._module

    def current(self) -> Any:
        """A dictionary, or a copy of the module if any of its layers was replaced."""
        with self._lock, jax.core.eval_context():
            if self._module is not None and self._has_changed():
                from jaxbart.nn.changes import frozen_copy, has_stock_layers

                self._last_seen = jax.tree.flatten(self._module)
                copy = frozen_copy(self._module, lambda x: self._compact.get(id(x), (x, x))[1])
                self._current = copy.params if has_stock_layers(self._module) else copy
                self._compact = _still_in(self._compact, self._last_seen[0])
                self._replicas = {}
            return self._current

    def widened(self) -> Any:
        """`current`, with no weight stored as float16."""
        return jax.tree.map(widen, self.current())

    def replicas(self, count: int | None = None) -> list[Replica]:
        """One for each of the first `count` local devices, or one divided among them all.

        They last until the weights change.
        """
        shards = self._layout.mesh.size if self._layout else 1
        choose = divisible_backend if self._layout else fastest_backend
        with self._lock:
            weights, devices = self.current(), jax.local_devices()[::shards][:count]
            for device in set(devices) - self._replicas.keys():
                backend = choose(device.platform, self._config, precision_of(weights))
                placed = self._place(weights, device)
                self._replicas[device] = Replica(placed, self._config, backend, device, shards)
            return [self._replicas[device] for device in devices]

    def _has_changed(self) -> bool:
        (leaves, structure), (before, old) = jax.tree.flatten(self._module), self._last_seen
        if old is None or structure != old:
            return True
        # A NumPy array may have been changed in place.
        return not all(
            a is b and not isinstance(a, np.ndarray) for a, b in zip(leaves, before, strict=True)
        )

    def _place(self, weights: Any, device: jax.Device) -> Any:
        leaves = jax.tree.leaves(weights)
        copies = _still_in(self._copies.get(device, {}), leaves)
        places = [device] * len(leaves)
        if self._layout:
            places = jax.tree.leaves(self._layout.shardings(weights))
        for leaf, place in zip(leaves, places, strict=True):
            if id(leaf) not in copies:
                copies[id(leaf)] = (leaf, jax.device_put(leaf, place))
        self._copies[device] = copies
        return jax.tree.map(lambda x: copies[id(x)][1], weights)


def _still_in[T](by_id: dict[int, T], arrays: list[Any]) -> dict[int, T]:
    return {id(x): by_id[id(x)] for x in arrays if id(x) in by_id}
