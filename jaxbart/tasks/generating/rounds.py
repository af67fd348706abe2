"""A document is decoded in rounds: its parts together, then whatever their results call for."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from jaxbart.engine.requests import Request
from jaxbart.tasks.generating.results import Result


class Round(NamedTuple):
    """Work for the engine. Whoever runs it, here or in the server, gives the results to `then`."""

    requests: list[Request]
    then: Callable[[list[Result]], "Round | Result"]

    def finished_by(self, finish: Callable[[Result], Result]) -> "Round":
        """The same work, with `finish` applied to the result of its last round."""

        def then(results: list[Result]) -> Round | Result:
            outcome = self.then(results)
            return outcome.finished_by(finish) if isinstance(outcome, Round) else finish(outcome)

        return Round(self.requests, then)


def run_rounds(
    decode: Callable[[Iterable[Request]], Iterator[Result]], first_rounds: Iterable[Round]
) -> Iterator[Result]:
    """Each document's result, in order. The first rounds of all documents share batches."""
    ahead, behind = itertools.tee(first_rounds)
    results = decode(request for first in ahead for request in first.requests)
    for first in behind:
        outcome = first.then(list(itertools.islice(results, len(first.requests))))
        while isinstance(outcome, Round):
            outcome = outcome.then(list(decode(outcome.requests)))
        yield outcome


def with_limit(request: Request, new_tokens: int) -> Request:
    """The request with another maximum length, which its minimum gives way to."""
    options = request.options
    least = min(options.shortest, len(options.prompt) + new_tokens)
    options = replace(
        options, max_length=None, max_new_tokens=new_tokens, min_length=least, min_new_tokens=None
    )
    return replace(request, options=options)
