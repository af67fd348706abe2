"""A kernel stands in for an equation of `functional/` only while that equation is unedited.

This compares code and not results, since trial inputs would miss an edit that acts only on large
scores or long sequences. Comments, docstrings, annotations and layout do not count.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import textwrap
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from jaxbart.functional import activations, attention, int8, norm
from jaxbart.functional.linear import linear


def _activation(name: Any) -> Callable[[], Any]:
    return lambda: (activations.activate, activations.ACTIVATIONS[name])


# For each kernel: its equation, and the `digest` of the form that the kernel computes. If you
# change both, put the new digest here, and the tests in tests/backends/ compare them again.
KERNELS: dict[str, tuple[Callable[[], Any], str]] = {
    "attention": (lambda: attention.grouped_query_attention, "b2e1f9838de1"),
    "layer_norm": (lambda: norm.layer_norm, "788c729c4e49"),
    "rms_norm": (lambda: norm.rms_norm, "d935ec58e0b9"),
    "linear": (lambda: linear, "4c59d69a004a"),
    "quantize": (lambda: int8.quantize, "370347e6a6b6"),
    "gelu": (_activation("gelu"), "a9e1793c49b6"),
    "gelu_new": (_activation("gelu_new"), "0324bf93a3c7"),
    "relu": (_activation("relu"), "13946377a4ee"),
    "silu": (_activation("silu"), "d673ef37330c"),
    "swish": (_activation("swish"), "d673ef37330c"),
}


def is_edited(name: str) -> bool:
    """Whether the equation must run as it is written. It is asked only while JAX traces."""
    equation, expected = KERNELS.get(name, (None, ""))
    if equation and digest(equation()) == expected:
        return False
    warnings.warn(f"The equation of {name} was edited, so it runs with no kernel.", stacklevel=1)
    return True


def digest(equation: Any) -> str:
    return hashlib.sha256(repr(list(_parts(equation, set()))).encode()).hexdigest()[:12]


def _parts(value: Any, seen: set[CodeType]) -> Iterator[str]:
    """A function's syntax, and that of everything that it calls or reads by a global name."""
    if isinstance(value, FunctionType) and value.__globals__["__name__"].startswith("jaxtyping"):
        value = inspect.unwrap(value)  # A shape checker changes no result.
    if isinstance(value, tuple):
        for each in value:
            yield from _parts(each, seen)
    elif isinstance(value, int | float | str):
        yield repr(value)
    elif str(getattr(value, "__module__", "")).startswith("jax.") and callable(value):
        yield getattr(value, "__name__", "")
    elif isinstance(value, FunctionType) and value.__code__ not in seen:
        seen.add(value.__code__)
        syntax, names = _read(value.__code__)
        yield syntax
        yield from _parts(tuple(map(value.__globals__.get, names)), seen)


@functools.cache
def _read(code: CodeType) -> tuple[str, list[str]]:
    """A function's defaults and body, in words that no release of Python changes; and its names."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        definition: Any = ast.parse(textwrap.dedent("".join(inspect.getblock(lines)))).body[0]
        body = definition.body[ast.get_docstring(definition) is not None :]
        roots = [*definition.args.defaults, *filter(None, definition.args.kw_defaults), *body]
    except (IndexError, SyntaxError, AttributeError, TypeError):  # A lambda, or code from a prompt.
        return "unknown", []
    nodes = [node for root in [*roots, *definition.decorator_list] for node in ast.walk(root)]
    words = [(type(node).__name__, *_fields(node)) for node in nodes]
    return repr(words), [node.id for node in nodes if isinstance(node, ast.Name)]


def _fields(node: ast.AST) -> Iterator[Any]:
    for _, value in ast.iter_fields(node):
        if isinstance(value, list):
            yield from [len(value)] * bool(value)
        elif not isinstance(value, ast.AST | None):
            yield value
