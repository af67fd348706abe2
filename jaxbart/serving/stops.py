"""End a generated text before the first of a client's stop strings."""

from collections.abc import Sequence

from jaxbart.errors import require

_MOST_STOPS, _LONGEST_STOP = 4, 100


class Stops:
    """Fed a text piece by piece, it lets through what cannot be part of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        are_short = len(stops) <= _MOST_STOPS and all(0 < len(x) <= _LONGEST_STOP for x in stops)
        expected = f"at most {_MOST_STOPS} texts of 1 to {_LONGEST_STOP} characters"
        require(are_short, "stop", stops, expected)
        self._stops, self._held = stops, ""
        self.is_found = False

    def cut(self, text: str) -> tuple[str, bool]:
        """A whole text up to its first stop string, and whether it has one."""
        # The one that is complete first wins, as it would in a stream.
        found = [(text.find(x) + len(x), text.find(x)) for x in self._stops if x in text]
        return (text[: min(found)[1]], True) if found else (text, False)

    def feed(self, piece: str, *, is_last: bool) -> str:
        """What can now be shown. The text is over once `is_found`."""
        text, self.is_found = self.cut(self._held + piece)
        if self.is_found or is_last:
            return text
        beginnings = (x[:size] for x in self._stops for size in range(1, len(x)))
        held = max((len(x) for x in beginnings if text.endswith(x)), default=0)
        self._held = text[len(text) - held :]
        return text[: len(text) - held]
