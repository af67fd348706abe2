"""What goes into the engine, and what comes back."""

from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from jaxbart.decoding import Options, Sequences
from jaxbart.engine.examples import Example


@dataclass(frozen=True)
class Request:
    """One input to decode. Its ids and options must already have been checked against the model.

    Attributes:
        ids: the source or, for a model without an encoder, the prompt.
        frames: for an encoder with a front end. The `ids` then only give its length.
        seed, number: together, these decide its random draws.
        batch_size: the most inputs to decode beside it on one device, itself included. With
            None, the engine chooses by their lengths.
        drafts: whether to check tokens copied from the source; with None, where that helps.
        stream: keep its ticket's `tokens` up to date.
        reserved_length: its cache holds at least this many new tokens. Requests that reserve the
            same length share a batch, however short their own limits.
        give_up_after: if it needs more new tokens than this, its sequences come back empty.
        fixed_shape: its batch has `batch_size` slots and fits any source or prompt, however
            few requests wait. A server sets this, so that it can compile ahead.
        longest_input: with `fixed_shape`, the most tokens that it takes in a source or prompt; by
            default, the model's window.
    """

    ids: Sequence[int]
    options: Options
    seed: int = 0
    number: int = 0
    batch_size: int | None = None
    drafts: bool | None = None
    stream: bool = False
    reserved_length: int = 0
    give_up_after: int | None = None
    fixed_shape: bool = False
    longest_input: int = 0
    frames: np.ndarray | None = field(default=None, compare=False)

    @property
    def source(self) -> Example:
        return {"source": self.ids} | ({} if self.frames is None else {"frames": self.frames})


class Ticket(Future[Sequences]):
    """A request's sequences, once they are ready. It can be cancelled until then."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request
        # What the first beam has generated so far, if the request is streamed.
        self.tokens: list[int] = []
        self.log_probs: list[float] = []

    def settle(self, outcome: Sequences | Exception) -> None:
        with suppress(InvalidStateError):  # Another thread has just cancelled it.
            if isinstance(outcome, Exception):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)
