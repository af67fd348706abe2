"""The layers that hold parameters: linear maps, embeddings and norms."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxbart.backends import operations
from jaxbart.backends.plain import Multiplying
from jaxbart.config import Activation, NormType
from jaxbart.functional.activations import activate
from jaxbart.functional.linear import embed
from jaxbart.functional.params import Params
from jaxbart.functional.spec import BlockSpec
from jaxbart.layers.base import Child, Layer, pytree
from jaxbart.layers.context import Context
from jaxbart.sharding import gather_weights


class _Matrix(Layer):
    weight: Any

    def __init__(self, params: Params) -> None:
        super().__init__(**params)

    def _multiply(
        self, x: Array, context: Context | None, activation: Activation | None, is_logits: bool
    ) -> Array:
        context = Context.of(self, x, context)
        how = Multiplying(activation, context.dtype, None if is_logits else context.dtype)
        return operations.linear(gather_weights(self.params), x, context.active_rows, how)


@pytree
class Linear(_Matrix):
    def __call__(
        self,
        x: Float[Array, "*rows in"],
        *,
        activation: Activation | None = None,
        is_logits: bool = False,
        context: Context | None = None,
    ) -> Float[Array, "*rows out"]:
        """activation(x Wᵀ + b).

        Args:
            x: the inputs.
            activation: the name of an activation function, which the kernel then applies.
            is_logits: return float32, whatever type the layer computes in.
        """
        return self._multiply(x, context, activation, is_logits)


def project(
    linear: Child, x: Array, context: Context, activation: Activation | None = None, **how: Any
) -> Array:
    """Call a linear layer. Ours applies the activation in its kernel."""
    if isinstance(linear, Linear):
        return linear(x, activation=activation, context=context, **how)
    return activate(linear(x), activation)


@pytree
class Embedding(_Matrix):
    def __call__(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        """The vector of each token.

        Args:
            ids: token ids, of any shape.
        """
        return Context.of(self, ids).cast(embed(gather_weights(self.params["weight"]), ids))

    def attend(
        self, x: Float[Array, "*rows width"], *, context: Context | None = None
    ) -> Float[Array, "*rows vocab"]:
        """The logit of each token in the vocabulary, for an output layer tied to the embedding.

        Args:
            x: the final hidden states.
        """
        return self._multiply(x, context, None, is_logits=True)


class _Norm(Layer):
    norm_type: ClassVar[NormType]

    def __init__(self, params: Params, epsilon: float) -> None:
        super().__init__(**params)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        """Normalise over the last axis. This computes in float32, whatever type it returns.

        Args:
            x: the hidden states.
        """
        normalized = operations.normalize(self.params, jnp.asarray(x), self.norm_type, self.epsilon)
        return Context.of(self, x).cast(normalized)


@pytree
class LayerNorm(_Norm):
    norm_type = "layer"


@pytree
class RmsNorm(_Norm):
    norm_type = "rms"


def basic_layers(params: Params, spec: BlockSpec) -> dict[str, Any]:
    """The norms, linear layers and tables among `params`, by name."""
    norm = RmsNorm if spec.norm_type == "rms" else LayerNorm
    parts: dict[str, Any] = {}
    for name, part in params.items():
        if name.endswith("norm"):
            parts[name] = norm(part, spec.norm_epsilon)
        elif not isinstance(part, dict | list):
            parts[name] = part
        elif isinstance(part, dict) and "weight" in part:
            parts[name] = Linear(part)
    return parts
