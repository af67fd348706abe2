"""Results go to standard output, and progress to standard error."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# A model can copy these from its input. They would split a result's line or drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def one_line(text: str) -> str:
    return _CONTROLS.sub(" ", text)


def as_document(text: str) -> str:
    """The text with its own line ends but the last `\\n`, which whoever prints it adds."""
    return _CONTROLS.sub(lambda x: x[0] if x[0].isspace() else " ", text.removesuffix("\n"))


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    class KeepsCursor(Console):
        def show_cursor(self, show: bool = True) -> bool:
            return False  # After Ctrl-C or a kill, nothing would restore a hidden cursor.

    console = KeepsCursor(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )


def with_progress[T](items: Iterable[T], title: str, total: int, done: int = 0) -> Iterator[T]:
    """The bar shows while an item is awaited, and makes way for whatever is then printed."""
    if total == 1:  # A bar would tell nothing, and Rich is slow to import.
        yield from items
        return
    with progress_bar() as progress:
        bar = progress.add_task(title, total=total, completed=done)
        for item in items:
            progress.live.stop()
            yield item
            progress.advance(bar)
            progress.start()


def print_stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        sys.stdout.write(one_line(piece))
        sys.stdout.flush()


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(one_line("  ".join(map(str.ljust, row, widths))).rstrip())
