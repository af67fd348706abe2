"""SIGTERM and Ctrl-C, put off until the run has saved a checkpoint."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

import jax

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """While this is entered, a signal is only noted. It takes effect on leaving.

    Python gives signals to the main thread alone, so in another this does nothing.
    """

    def __init__(self, highest_of_processes: Callable[[int], jax.Array]) -> None:
        self._highest_of_processes = highest_of_processes
        self._signal = 0
        self._vote: jax.Array | int = 0
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # None is a handler from outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if self._signal and error_type is None:
            if callable(handler := self._earlier_handlers.get(self._signal)):
                handler(self._signal, None)  # For Ctrl-C, Python's own raises KeyboardInterrupt.
            raise SystemExit(128 + self._signal)

    def is_agreed(self) -> bool:
        """Whether any process has had a signal. All get the same answer at the same call."""
        if jax.process_count() == 1:
            return bool(self._signal)
        # Reading the last call's vote, and not this one's, spares a wait for the step under way.
        agreed = int(self._vote)
        self._signal = self._signal or agreed
        self._vote = self._highest_of_processes(self._signal)
        return bool(agreed)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # Whoever presses Ctrl-C twice does not want to wait.
        self._signal = number
