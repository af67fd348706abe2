"""Ask the Hub which commit a revision names now. This needs no JAX, so it can run meanwhile."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_Question = tuple[str, str | None, str]  # A repository, a revision and a file.
_asked: ContextVar[tuple[_Question, Future[str | None]] | None] = ContextVar("asked", default=None)


def commit_of(name: str, revision: str | None, file: str) -> str | None:
    """The commit from which the Hub serves `file`. Raises the errors of the Hub's client."""
    answer = _answer_to((name, revision, file))
    return answer.result() if answer else _request(name, revision, file)()


@contextmanager
def asking_ahead(model: Any, revision: Any, subfolder: Any) -> Iterator[None]:
    """If `model` is a name on the Hub, have its commit on the way while the block runs."""
    question = (model, revision, f"{subfolder}/config.json" if subfolder else "config.json")
    if not may_be_on_the_hub(model) or _answer_to(question):
        yield
        return
    request, answer = _request(*question), Future[str | None]()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()  # Or a slow Hub would delay an exit.
    token = _asked.set((question, answer))
    try:
        yield
    finally:
        _asked.reset(token)


def may_be_on_the_hub(model: Any) -> bool:
    is_name = isinstance(model, str) and not model.startswith((".", "/", "~"))
    return is_name and not os.path.exists(model)


def _answer_to(question: _Question) -> Future[str | None] | None:
    asked = _asked.get()
    return asked[1] if asked and asked[0] == question else None


def _request(name: str, revision: str | None, file: str) -> Callable[[], str | None]:
    # Late, since a folder needs none of it; and here, since two threads cannot safely import it.
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    return lambda: get_hf_file_metadata(hf_hub_url(name, file, revision=revision)).commit_hash
