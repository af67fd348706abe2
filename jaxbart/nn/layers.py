"""The modules that hold parameters: linear maps, embeddings and norms."""

from typing import Any, ClassVar, Unpack

import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxbart.config import Activation, NormType
from jaxbart.functional import BlockSpec, embed
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.params import linear_spec, norm_spec
from jaxbart.nn.base import LinearSettings, Module, Precisions, new_param


class Linear(Module):
    """x Wᵀ + b, with the weight stored `[out, in]`.

    Args:
        std: the spread of the normal weights, unless there is a `kernel_init`.
        dtype: what to compute in and return. With None, the product runs in the weight's type
            and the result is float32.
        param_dtype: what the parameters are stored in.
        kernel_init, bias_init: initialisers, as Flax's layers take them.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        use_bias: bool = True,
        std: float = 0.02,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype, spec = dtype, linear_spec(inputs, outputs)
        self.weight = new_param(
            spec["weight"], kernel_init, std=std, param_dtype=param_dtype, rngs=rngs
        )
        if use_bias:
            self.bias = new_param(spec["bias"], bias_init, param_dtype=param_dtype, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "*rows in"],
        *,
        activation: Activation | None = None,
        backend: Backend = PLAIN,
    ) -> Float[Array, "*rows out"]:
        return backend.computing_in(self.dtype).linear(self.params, x, activation)


class Embedding(Linear):
    """A vector for each token id. `attend` goes the other way, and gives a score for each token."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        *,
        use_bias: bool = False,
        std: float = 0.02,
        rngs: nnx.Rngs,
        **settings: Unpack[LinearSettings],
    ) -> None:
        super().__init__(width, vocab_size, use_bias=use_bias, std=std, rngs=rngs, **settings)

    def __call__(
        self, x: Array, *, activation: Activation | None = None, backend: Backend = PLAIN
    ) -> Array:
        """The vectors of the ids `x`. Given vectors, it is the `Linear` that `attend` is."""
        if jnp.issubdtype(x.dtype, jnp.floating):
            return super().__call__(x, activation=activation, backend=backend)
        return backend.computing_in(self.dtype).cast(embed(self.weight.get_value(), x))

    def attend(
        self, x: Float[Array, "*rows width"], *, backend: Backend = PLAIN
    ) -> Float[Array, "*rows vocab"]:
        return Linear.__call__(self, x, backend=backend)


class NormSettings(Precisions, total=False):
    scale_init: Initializer | None
    rngs: nnx.Rngs | None  # Only for a `scale_init` that is random.


class _Norm(Module):
    norm_type: ClassVar[NormType]

    def __init__(self, width: int, epsilon: float, **settings: Unpack[NormSettings]) -> None:
        self.epsilon, self.dtype = epsilon, settings.pop("dtype", None)
        spec, scale_init = norm_spec(width, self.norm_type), settings.pop("scale_init", None)
        others: dict[str, Any] = dict(settings)
        self.scale = new_param(spec["scale"], scale_init, **others)
        if "bias" in spec:
            self.bias = new_param(spec["bias"], **others)

    def __call__(
        self, x: Float[Array, "*rows width"], *, backend: Backend = PLAIN
    ) -> Float[Array, "*rows width"]:
        normalized = backend.normalize(self.params, x, self.norm_type, self.epsilon)
        return normalized if self.dtype is None else normalized.astype(self.dtype)


class LayerNorm(_Norm):
    """`functional.layer_norm`, which computes in float32 whatever it returns."""

    norm_type = "layer"

    def __init__(
        self, width: int, *, epsilon: float = 1e-5, **settings: Unpack[NormSettings]
    ) -> None:
        super().__init__(width, epsilon, **settings)


class RmsNorm(_Norm):
    """`functional.rms_norm`, which computes in float32 whatever it returns."""

    norm_type = "rms"

    def __init__(
        self, width: int, *, epsilon: float = 1e-6, **settings: Unpack[NormSettings]
    ) -> None:
        super().__init__(width, epsilon, **settings)


def norm_for(spec: BlockSpec, width: int, settings: LinearSettings) -> LayerNorm | RmsNorm:
    return (RmsNorm if spec.norm_type == "rms" else LayerNorm)(
        width,
        epsilon=spec.norm_epsilon,
        dtype=settings.get("dtype"),
        param_dtype=settings.get("param_dtype", jnp.float32),
    )
