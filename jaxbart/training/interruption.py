"""SIGTERM and Ctrl-C, put off until the run has saved a checkpoint."""

import signal
import threading
from types import FrameType
from typing import Any, Self

import jax

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """While this is entered, a signal is only noted. It takes effect on leaving.

    Python gives signals to the main thread alone, so in another this does nothing.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._heard = 0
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
        if self.signal and error_type is None:
            if callable(handler := self._earlier_handlers.get(self.signal)):
                handler(self.signal, None)  # For Ctrl-C, Python's own raises KeyboardInterrupt.
            raise SystemExit(128 + self.signal)

    @property
    def is_agreed(self) -> bool:
        """Whether to stop. Several processes must all stop after the same step."""
        return bool(self._heard if jax.process_count() > 1 else self.signal)

    def hear(self, highest: int) -> None:
        """Learn the highest `signal` that any process had when a step began."""
        self._heard = self._heard or highest
        self.signal = self.signal or highest

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # Whoever presses Ctrl-C twice does not want to wait.
        self.signal = number
