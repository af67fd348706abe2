"""Jinja for a stranger's template: it sees only plain data, and its work and output are limited.

Jinja's own sandbox hides Python's internals, but lets a template loop and allocate for ever.
So each turn of a loop, and each value that a template computes, passes through `_Budget.spend`.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import StrictUndefined, Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MOST_STEPS, MOST_CHARACTERS = 100_000, 2**20  # Both grow with the data that a template is given.
_CHARACTERS_PER_STEP = 1000
_LARGEST_PRODUCT = 2**27
# Filters and methods whose result can be as large as their subject times an argument.
_MULTIPLYING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "batch"}
_MULTIPLYING |= {"slice", "join", "replace", "translate", "tojson", "to_bytes", "round"}
_FORMATTING = {"format", "format_map", "%"}
_COMPUTED = (nodes.Concat, nodes.BinExpr, nodes.Call, nodes.Filter, nodes.List, nodes.Dict)


def plain_data(value: Any) -> Any:
    """A copy in JSON's types. Any other object becomes an error, should a template use it."""
    if hasattr(value, "model_dump"):  # As the messages of OpenAI's client have.
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain_data, value))
    if value is None or isinstance(value, bool | StrictUndefined):
        return value
    for kind, as_plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(value, kind):  # A subclass, such as an enum, has methods of its own.
            return as_plain(value)  # type: ignore[arg-type]
    hint = f"a template may read only text, numbers, lists and dictionaries, not {type(value)}"
    return StrictUndefined(hint, exc=SecurityError)


class _Budget:
    """What one rendering may still do."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._sizes: dict[int, tuple[Any, int]] = {}  # By id. A template cannot change a value.
        self._steps, self._largest = float("inf"), float("inf")
        given, messages = self.size(values), len(values.get("messages", ()))
        self._steps = MOST_STEPS + 500 * messages + given // 10
        self._largest = MOST_CHARACTERS + 4 * given

    def size(self, value: Any) -> int:
        """About the length of the value as text."""
        if isinstance(value, int):  # Or rather the cost of computing with a huge one.
            return 1 + value.bit_length() ** 2 // 1000
        if not isinstance(value, list | tuple | dict):
            return len(value) if isinstance(value, str | bytes | range) else 1
        if id(value) not in self._sizes:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            self._steps -= len(parts) / 10
            self._sizes[id(value)] = value, 1 + sum(map(self.size, parts))
        return self._sizes[id(value)][1]

    def spend(self, size: int) -> None:
        """Count one step, which makes a value of that size."""
        self.require_room(size)
        self._steps -= 1 + size / _CHARACTERS_PER_STEP
        if self._steps < 0:
            raise SecurityError("it takes too many steps, and may never end")

    def require_room(self, size: int) -> None:
        if size > self._largest:
            raise SecurityError(f"it makes a text of over {self._largest:,} characters")


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    """Set up as `transformers` sets up its own. Make a template of what `parse` gives."""

    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, filters: Mapping[str, Any], functions: Mapping[str, Any]) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters |= {**filters, "_counted": _counted, "_modest": _modest}
        # The class `dict` would offer `dict.update(message, ...)`.
        self.globals |= {
            **functions,
            "dict": lambda *x, **y: dict(*x, **y),
            "namespace": _Namespace,
        }
        del self.globals["lipsum"]

    def parse(self, source: str, *names: Any) -> nodes.Template:
        return _Counting().visit(super().parse(source, *names)).set_environment(self)

    def render(self, template: Template, values: Mapping[str, Any]) -> str:
        entered = _budget.set(_Budget(values))
        try:
            return template.render(values)
        finally:
            _budget.reset(entered)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output with this, and that of each macro and block."""
        kept, size, budget = [], 0, _budget.get()
        for piece in pieces:
            kept.append(piece)
            budget.require_room(size := size + len(piece))
        return "".join(kept)

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # Jinja hands a template its own wrapper in place of `str.format`.
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        given = [*arguments, *(x for name, x in keywords.items() if name[0] != "_")]
        _modest(context, subject, getattr(function, "__name__", ""), *given)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%":
            _modest(context, left, "%", *(right if isinstance(right, tuple) else [right]))
        elif operator == "**" and isinstance(right, int) and isinstance(left, int):
            budget.spend((left.bit_length() * right) ** 2 // 1000)
        for repeated, times in ((left, right), (right, left)) if operator == "*" else ():
            if isinstance(times, int) and isinstance(repeated, str | bytes | list | tuple):
                budget.spend(budget.size(repeated) * max(times, 0))
        return super().call_binop(context, operator, left, right)


class _Namespace(Namespace):
    """Python looks up names such as `__class__` in a namespace's own attributes."""

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **keywords).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace's attribute {name!r} is unsafe")
        super().__setitem__(name, value)


@pass_context  # So that Jinja does not compute it while compiling, with no budget.
def _counted(_: Any, value: Any) -> Any:
    budget = _budget.get()
    budget.spend(budget.size(value))
    return value


@pass_context
def _modest(_: Any, subject: Any, name: str, *arguments: Any) -> Any:
    """The subject, unless that filter or method could make something huge of it in one step."""
    if name in _MULTIPLYING or (name in _FORMATTING and isinstance(subject, str)):
        budget = _budget.get()
        factors = [abs(x) if isinstance(x, int) else budget.size(x) for x in arguments]
        if name in _FORMATTING:
            factors += map(int, re.findall(r"\d{1,20}", subject))  # Widths.
        if budget.size(subject) * max(factors, default=0) > _LARGEST_PRODUCT:
            raise SecurityError(f"its use of {name} could make too long a text")
    return subject


class _Counting(NodeTransformer):
    def generic_visit(self, node: Any, *_: Any, **__: Any) -> Any:
        call: Any = getattr(node, "call", None)
        node = super().generic_visit(node)
        if isinstance(node, nodes.CallBlock):
            node.call = call  # Jinja needs the call itself here.
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_counted")))
            node.test = node.test and _filtered(node.test, "_counted")
        elif isinstance(node, nodes.Filter):
            if node.node is None:  # In `{% filter %}`, the subject is the block.
                return node
            given = [*node.args, *(keyword.value for keyword in node.kwargs)]
            node.node = _filtered(node.node, "_modest", nodes.Const(node.name), *given)
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        return _filtered(node, "_counted") if isinstance(node, _COMPUTED) or is_tuple else node


def _filtered(node: Any, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno or 1)
