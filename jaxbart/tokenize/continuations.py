"""The ids of a text that follows a prompt whose own ids must stay as they are."""

from collections.abc import Callable


def continuation(to_ids: Callable[[str], list[int]], prompt: str, text: str) -> list[int]:
    """As in the joined text, unless a token would straddle the join; then as after another text.

    On its own the text would be no better, since SentencePiece puts a space before any text.
    """
    for before in (prompt, "a\n", "a"):
        start, joined = to_ids(before), to_ids(before + text)
        if joined[: len(start)] == start:
            return joined[len(start) :]
    return to_ids(text)
