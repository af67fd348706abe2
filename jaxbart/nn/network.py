"""A model's children, handed to the equations of `jaxbart.functional`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array

from jaxbart.config import Activation, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import Backend
from jaxbart.functional.linear import embed, linear
from jaxbart.functional.network import HeadParts, MemoryProjection
from jaxbart.nn.block import memory_of
from jaxbart.nn.calls import as_norm, as_projection, call, has_our_call
from jaxbart.nn.layers import Embedding, Linear
from jaxbart.nn.stack import TaskHead


@dataclass(frozen=True)
class ModuleNetwork:
    model: Any

    def embed(self, ids: Array) -> Array:
        embedding = self.model.embedding
        if type(embedding) is Linear:
            return embed(embedding.weight.get_value(), ids)
        return embedding(jnp.asarray(ids))

    def stack(self, side: Side) -> Callable[..., Array]:
        stack = getattr(self.model, side)
        if has_our_call(stack):
            return partial(call, stack)
        return lambda x, memories=(), **context: call(stack, x, *memories, **context)

    def memory_projections(self) -> list[MemoryProjection]:
        decoder = self.model.decoder
        if has_our_call(decoder):
            return [Partial(memory_of, layer) for layer in decoder.layers]
        return [Partial(_whole_source)]

    def head(self, backend: Backend) -> HeadParts:
        head = getattr(self.model, "head", None)
        if callable(head):
            return HeadParts(None, None, as_projection(head, backend))
        if not isinstance(head, TaskHead | None):
            raise JaxbartError(f"The head, a {type(head).__name__}, needs a __call__; add one.")
        dense, norm = getattr(head, "dense", None), getattr(head, "norm", None)
        output = getattr(head, "output", None) or getattr(self.model, "output", None)
        return HeadParts(
            dense=dense and as_projection(dense, backend),
            norm=norm and as_norm(norm, backend),
            output=as_projection(output, backend) if output else partial(self._tied, backend),
        )

    def _tied(self, backend: Backend, x: Array, activation: Activation | None = None) -> Array:
        """Score tokens with the embedding: by its `attend`, or else by its vector for each id."""
        embedding = self.model.embedding
        if hasattr(embedding, "attend"):
            return call(embedding.attend, x, backend=backend)
        if type(embedding) is Linear:
            return embedding(x, backend=backend)
        wrapped = [part for _, part in nnx.iter_modules(embedding) if isinstance(part, Embedding)]
        params: Any = wrapped[0].params if wrapped else {}  # For the logits' bias.
        return linear(params | {"weight": embedding(jnp.arange(self.model.config.vocab_size))}, x)


def _whole_source(encoded: Array, backend: Backend) -> Array:
    return encoded
