"""A whole model as the equations see it, be its weights a dictionary or a Flax module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
from jaxtyping import Array

from jaxbart.config import Config, Side
from jaxbart.functional.backend import Backend, Projection
from jaxbart.functional.block import block_spec, stacked_block
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.linear import embed
from jaxbart.functional.multi_head import CrossAttentionParams, project_memory
from jaxbart.functional.params import Params
from jaxbart.functional.stack import StackParts, apply_stack

# From the encoder's output to what one decoder layer reads of it. It is a pytree.
MemoryProjection = Callable[[Array, Backend], Any]


class HeadParts(NamedTuple):
    """The layers after the final hidden states. What a head lacks is None."""

    dense: Projection | None
    norm: Callable[[Array], Array] | None
    output: Projection


class Network(Protocol):
    def embed(self, ids: Array) -> Array: ...

    def stack(self, side: Side) -> Callable[..., Array]:
        """Takes the arguments of `apply_stack`, from `x` on."""

    def memory_projections(self) -> list[MemoryProjection]: ...

    def head(self, backend: Backend) -> HeadParts: ...


class ModuleWeights(Protocol):
    """A model of `jaxbart.nn`."""

    def as_network(self) -> Network: ...


Weights = Params | ModuleWeights


def network_of(weights: Weights, config: Config) -> Network:
    return _ParamsNetwork(weights, config) if isinstance(weights, Mapping) else weights.as_network()


@dataclass(frozen=True)
class _ParamsNetwork:
    params: Any
    config: Config

    def embed(self, ids: Array) -> Array:
        return embed(self.params["embedding"]["weight"], ids)

    def stack(self, side: Side) -> Callable[..., Array]:
        stack, spec = self.params[side], block_spec(self.config, side)
        parts = StackParts(
            layers=[partial(stacked_block, layer, spec) for layer in stack["layers"]],
            embedding_norm=_bound(spec.normalize, stack.get("embedding_norm")),
            final_norm=_bound(spec.normalize, stack.get("final_norm")),
            positions=stack.get("positions"),
            relative_bias=stack.get("relative_bias"),
            types=stack.get("types"),
        )
        return partial(apply_stack, parts, self.config, side)

    def memory_projections(self) -> list[MemoryProjection]:
        heads, layers = self.config.decoder_attention_heads, self.params["decoder"]["layers"]
        return [_ParamsMemory(layer["cross_attention"], heads) for layer in layers]

    def head(self, backend: Backend) -> HeadParts:
        head = self.params.get("head", {})
        output = head.get("output") or self.params.get("output") or self.params["embedding"]
        return HeadParts(
            dense=_bound(backend.linear, head.get("dense")),
            norm=_bound(block_spec(self.config, "encoder").normalize, head.get("norm")),
            output=partial(backend.linear, output),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ParamsMemory:
    params: CrossAttentionParams
    heads: int = field(metadata={"static": True})

    def __call__(self, encoded: Array, backend: Backend) -> KeyValues:
        memory = project_memory(self.params, encoded, heads=self.heads, backend=backend)
        return backend.as_memory(memory)


def _bound(function: Callable[..., Array], params: Any) -> Callable[..., Array] | None:
    return None if params is None else partial(function, params)
