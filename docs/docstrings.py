"""A Griffe extension: a task's settings are added to its docstring only when it is imported."""

from typing import Any

import griffe


class WithSettings(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.docstring and any("documents_settings" in str(x.value) for x in func.decorators):
            func.docstring.value = griffe.dynamic_import(func.path).__doc__
