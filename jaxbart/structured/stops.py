"""Cut a generated text before the first of its stop strings."""

from collections.abc import Sequence

MOST_STOPS, LONGEST_STOP = 16, 100


def before_stop(text: str, stops: Sequence[str], *, partial: bool = False) -> str:
    """A `partial` text also loses an ending that may become a stop string.

    The one that is complete first wins, however the text was cut into tokens.

    >>> before_stop("one. two", ["ne. t", "."]), before_stop("one. t", [". two"], partial=True)
    ('one', 'one')
    """
    if found := [(text.find(x) + len(x), text.find(x)) for x in stops if x in text]:
        return text[: min(found)[1]]
    starts = range(max(len(text) - LONGEST_STOP, 0), len(text)) if partial and stops else ()
    held = (start for start in starts if any(x.startswith(text[start:]) for x in stops))
    return text[: next(held, None)]
