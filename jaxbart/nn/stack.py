"""The encoder or the decoder, and a task's head, as Flax modules."""

from functools import partial
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxbart.config import Config, Side
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.block import block_spec
from jaxbart.functional.params import Parameter, head_spec, stack_spec
from jaxbart.functional.stack import StackParts, apply_stack
from jaxbart.nn.base import LinearSettings, Module, new_param
from jaxbart.nn.block import Block
from jaxbart.nn.calls import as_norm, call
from jaxbart.nn.layers import Linear, norm_for


class Stack(Module):
    """Positions and layers, over the tokens' embeddings. `apply_stack` has the call's keywords."""

    def __init__(
        self, config: Config, side: Side, *, rngs: nnx.Rngs, **settings: Unpack[LinearSettings]
    ) -> None:
        self._config, self._side, self.dtype = config, side, settings.get("dtype")
        width, std, shape = config.d_model, config.init_std, config.stack(side)
        spec, param_dtype = block_spec(config, side), settings.get("param_dtype", jnp.float32)
        for name, part in stack_spec(config, side).items():
            if isinstance(part, Parameter):
                setattr(self, name, new_param(part, std=std, param_dtype=param_dtype, rngs=rngs))
            elif name != "layers":
                setattr(self, name, norm_for(spec, width, settings))
        self.layers: nnx.List[Any] = nnx.List(
            Block(
                width,
                shape.hidden,
                spec,
                reads_source=side == "decoder" and config.has_encoder,
                head_width=shape.head_width,
                gated=config.gated_feed_forward,
                use_bias=config.layer_bias,
                std=std,
                rngs=rngs,
                **settings,
            )
            for _ in range(shape.layers)
        )

    def __call__(
        self,
        x: Float[Array, "*batch query model"],
        source: Float[Array, "*batch source model"] | list[Any] | None = None,
        *,
        backend: Backend = PLAIN,
        **context: Any,
    ) -> Float[Array, "*batch query model"]:
        """`source` is the encoder's output, or a list of what each layer reads of it."""
        backend = backend.computing_in(self.dtype)

        def norm(name: str) -> Any:
            return as_norm(getattr(self, name), backend) if hasattr(self, name) else None

        def table(name: str) -> Any:
            return getattr(self, name)[...] if hasattr(self, name) else None

        parts = StackParts(
            layers=[partial(_call_copy if context.get("remat") else call, x) for x in self.layers],
            embedding_norm=norm("embedding_norm"),
            final_norm=norm("final_norm"),
            positions=table("positions"),
            relative_bias=table("relative_bias"),
            types=table("types"),
        )
        is_shared = source is not None and not isinstance(source, list)
        memories: Any = [source] * len(self.layers) if is_shared else source
        return apply_stack(parts, self._config, self._side, x, memories, backend=backend, **context)


def _call_copy(layer: Any, *inputs: Any, **context: Any) -> Array:
    """Inside `jax.checkpoint`, a module from outside could not advance its random streams."""
    return call(nnx.clone(layer), *inputs, **context)


class TaskHead(Module):
    """Holds the layers between the final hidden states and a task's logits."""

    def __init__(
        self, config: Config, *, rngs: nnx.Rngs, **settings: Unpack[LinearSettings]
    ) -> None:
        linear = partial(Linear, std=config.init_std, rngs=rngs, **settings)
        for name, part in head_spec(config).items():
            if name == "norm":
                self.norm = norm_for(block_spec(config, "encoder"), config.d_model, settings)
            else:
                outputs, inputs = part["weight"].shape
                setattr(self, name, linear(inputs, outputs, use_bias="bias" in part))
