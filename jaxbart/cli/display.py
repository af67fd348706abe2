"""Results go to standard output, and progress to standard error."""

import json
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

if TYPE_CHECKING:
    from jaxbart.tasks.results import Result

# A model can copy these from its input. They would split a result's line or drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def print_results(
    results: Iterable[tuple["Result", Any]], count: int, *, as_jsonl: bool, log_probs: bool
) -> None:
    """Print each result, with its input's id if it had one."""
    console = Console(stderr=True)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )
    bar = progress.add_task("Generating", total=count)
    with progress:
        for result, id in results:
            if as_jsonl:
                row = ({} if id is None else {"id": id}) | _fields(result, log_probs)
                lines = [json.dumps(row)]
            else:
                lines = [_CONTROLS.sub(" ", x.text) for x in (result, *result.alternatives)]
            progress.live.stop()  # Or the bar would draw over the text.
            print(*lines, sep="\n", flush=True)
            progress.advance(bar)
            progress.start()


def print_stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        sys.stdout.write(_CONTROLS.sub(" ", piece))
        sys.stdout.flush()
    print(flush=True)


def _fields(result: "Result", log_probs: bool) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("text", "tokens", "score", "finish_reason")}
    if log_probs:
        fields["log_probs"] = result.log_probs
    if result.alternatives:
        fields["alternatives"] = [_fields(other, log_probs) for other in result.alternatives]
    return fields
