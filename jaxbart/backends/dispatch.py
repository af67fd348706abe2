"""One JAX primitive, which runs an operation on the back end of the platform it is lowered for.

The choice is made so late that it holds inside a caller's own `jit`, `vmap`, `scan` and `grad`.
Unlike `lax.platform_dependent`, this traces only the chosen back end: cuDNN cannot even be traced
on a machine that lacks it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxbart.backends.cpu import cpu_backend
from jaxbart.backends.jax_internals import Primitive, checkpoint_rules
from jaxbart.backends.plain import PLAIN, Backend
from jaxbart.functional.meshes import varying_alike

# `with use_backend(PLAIN):` overrides the choice, so that back ends can be compared.
use_backend = jax.make_user_context(None)


def backend_for(platform: str, *, is_portable: bool = False) -> Backend:
    """With `is_portable`, one that XLA can divide among CPU devices, and `jax.export` can store."""
    # The imports are late, since Pallas is slow to import.
    if platform == "cpu":
        return cpu_backend().portable if is_portable else cpu_backend()
    if platform in ("cuda", "gpu"):
        from jaxbart.backends.gpu import GpuBackend

        return GpuBackend()
    if platform == "tpu":
        from jaxbart.backends.tpu import TpuBackend

        return TpuBackend()
    return PLAIN


def dispatch[Result](
    operation: Callable[[Backend, Any, Any], Result],
    rows: Any,
    weights: Any = None,
    *,
    for_derivative: Callable[[Any, Any], Result] | None = None,
    batch_axes: int = 0,
) -> Result:
    """`operation(backend, rows, weights)`. Call it inside `jit`, which caches the work here.

    Args:
        rows: arrays that all begin with the same batch axes, to which `vmap` may add one.
        weights: arrays that are the same for every row.
        for_derivative: an equal function to differentiate instead. Without one, the operation is a
            matrix multiplication, and the back end gives both the result and its gradient.
        batch_axes: how many that multiplication has.
    """
    arrays, structure = jax.tree.flatten(varying_alike((rows, weights)))
    result_structure: Any = None  # Noted while `bind` traces the operation.

    def on_arrays(function: Callable[..., Result], *arrays: Array) -> list[Array]:
        nonlocal result_structure
        result = function(*jax.tree.unflatten(structure, arrays))
        results, result_structure = jax.tree.flatten(result)
        return results

    call = _Call(
        run=lambda backend, *arrays: on_arrays(partial(operation, backend), *arrays),
        row_arrays=len(jax.tree.leaves(rows)),
        for_derivative=for_derivative and partial(on_arrays, for_derivative),
        batch_axes=batch_axes,
    )
    results = _primitive.bind(*arrays, call=call)
    return jax.tree.unflatten(result_structure, results)


@dataclass(frozen=True)
class _Call:
    """An operation on flat arrays. If it is linear in its last `tangents`, it has a `transpose`."""

    run: Callable[..., Sequence[Array]]  # (backend, *arrays) -> results
    row_arrays: int = 0
    for_derivative: Callable[..., Sequence[Array]] | None = None
    batch_axes: int = 0
    transpose: Callable[..., Sequence[Array]] | None = None
    tangents: int = 0


def _derived(run: Callable[..., Sequence[Array]], **parts: Any) -> _Call:
    """A part of a derivative. Higher derivatives are those of plain JAX."""
    return _Call(run, for_derivative=partial(run, PLAIN), **parts)


def _shapes(*arrays: Any, call: _Call) -> list[Any]:
    return jax.make_jaxpr(partial(call.run, PLAIN))(*arrays).out_avals


def _lower(platform: str, context: mlir.LoweringRuleContext, *arrays: Any, call: _Call) -> Any:
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", 1)
    if platform == "cuda" and getattr(module.axis_context, "device_assignment", ()) is None:
        # JAX names devices only to programs in which it has seen cuDNN's attention, which insists
        # on some. It never divides among them: `on_each_device` has done that already.
        axes: Any = module.axis_context
        axes = replace(axes, device_assignment=(*jax.devices() * devices,)[:devices])
        context = context.replace(module_context=module.replace(axis_context=axes))
    is_portable = devices > 1 or module.lowering_parameters.for_export
    backend = use_backend.value or backend_for(platform, is_portable=is_portable)
    return mlir.lower_fun(partial(call.run, backend), multiple_results=True)(context, *arrays)


def _vmap(
    primitive: Primitive, arrays: Sequence[Array], axes: Sequence[int | None], *, call: _Call
) -> Any:
    """The mapped axis becomes one more batch axis, unless the weights are mapped too."""
    count = call.row_arrays
    if any(axis is not None for axis in axes[count:]):
        results = jax.vmap(partial(call.run, PLAIN), tuple(axes))(*arrays)
    else:
        rows = jax.vmap(lambda *rows: rows, tuple(axes[:count]))(*arrays[:count])
        results = primitive.bind(*rows, *arrays[count:], call=call)
    return results, [0] * len(results)


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, call: _Call) -> Any:
    varied = [index for index, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    changes, count = [tangents[index] for index in varied], len(arrays)

    def in_varied(function: Callable[..., Any], arrays: Sequence[Array]) -> tuple[Any, list[Array]]:
        """`function` with its other arguments fixed, and the point at which to evaluate it."""

        def of_varied(*values: Array) -> list[Array]:
            new = dict(zip(varied, values, strict=True))
            return list(function(*(new.get(index, x) for index, x in enumerate(arrays))))

        return of_varied, [arrays[index] for index in varied]

    if call.for_derivative:
        return jax.jvp(*in_varied(call.for_derivative, arrays), changes)

    def linearized(backend: Backend, arrays: Sequence[Array]) -> tuple[Any, Any]:
        function, point = in_varied(partial(call.run, backend.differentiable), arrays)
        return jax.vjp(function, *point)

    def forward(backend: Backend, *arrays: Array) -> Any:
        # Where this is the very computation that `backward` begins with, XLA does it only once.
        return (
            linearized(backend, arrays)[0] if backend.shares_forward else call.run(backend, *arrays)
        )

    def tangent(_: Backend, *given: Array) -> Any:
        function, point = in_varied(partial(call.run, PLAIN), given[:count])
        return jax.jvp(function, point, list(given[count:]))[1]

    def backward(backend: Backend, *given: Array) -> Any:
        return list(linearized(backend, given[:count])[1](list(given[count:])))

    results = _product.bind(*arrays, call=replace(call, run=forward))
    linear = _derived(tangent, transpose=backward, tangents=len(changes))
    return results, _primitive.bind(*arrays, *changes, call=linear)


def _in_checkpoint(policy: Callable[..., Any], unknown: Any, at_hand: Any, equation: Any) -> Any:
    """Split a product into what is saved and what is computed again, as if it were JAX's own."""
    batch = tuple(range(equation.params["call"].batch_axes))

    def as_for_a_dot(_: Primitive, *types: Any, **__: Any) -> Any:
        unset = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
        axes = (((types[0].ndim - 1,), (types[1].ndim - 1,)), (batch, batch))
        return policy(lax.dot_general_p, *types[:2], dimension_numbers=axes, **unset)

    alone = jax.jit(partial(_primitive.bind, **equation.params))
    [jitted] = jax.make_jaxpr(alone)(*(x.aval for x in equation.invars)).eqns
    jitted = jitted.replace(invars=equation.invars, outvars=equation.outvars)
    return checkpoint_rules[jitted.primitive](as_for_a_dot, unknown, at_hand, jitted)


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: _Call) -> list[Any]:
    assert call.transpose
    point, tangents = arrays[: -call.tangents], arrays[-call.tangents :]
    cotangents = [ad.instantiate_zeros(x) for x in cotangents]
    gradients = _primitive.bind(*point, *cotangents, call=_derived(call.transpose))
    # A tangent may be known already, such as one of zeros from a custom derivative.
    wanted = map(ad.is_undefined_primal, tangents)
    return [None] * len(point) + [x if y else None for x, y in zip(gradients, wanted, strict=True)]


def _new_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays, call: call.run(PLAIN, *map(jnp.asarray, arrays)))
    primitive.def_abstract_eval(_shapes)
    batching.primitive_batchers[primitive] = partial(_vmap, primitive)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    mlir.register_lowering(primitive, partial(_lower, "other"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, partial(_lower, platform), platform=platform)
    return primitive


# The second is for a matrix multiplication's result under a derivative.
_primitive, _product = _new_primitive("jaxbart_operation"), _new_primitive("jaxbart_product")
checkpoint_rules[_product] = _in_checkpoint
