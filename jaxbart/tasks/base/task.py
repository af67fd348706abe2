"""What the tasks have in common, so that Python and the command line drive them all alike."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from jaxbart.errors import require


class Task[Item, Outcome](Protocol):
    def prepare(self, input: Any, name: str) -> Item:
        """Check and tokenise one input. Errors and warnings call it `name`."""

    def run(self, items: Iterable[Item]) -> Iterator[Outcome]:
        """Outcomes in order, reading only a few batches ahead."""


def prepared[Item](task: Task[Item, Any], inputs: Any, name: str = "texts") -> Iterator[Item]:
    require(isinstance(inputs, Iterable), name, inputs, "a list")
    for index, input in enumerate([inputs] if isinstance(inputs, str) else inputs):
        yield task.prepare(input, f"{name}[{index}]")


def run_all[Outcome](task: Task[Any, Outcome], inputs: Any, name: str = "texts") -> list[Outcome]:
    """Every input is checked before any runs."""
    return list(task.run(list(prepared(task, inputs, name))))
