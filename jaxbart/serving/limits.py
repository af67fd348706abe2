"""What one request may ask of the server, and how it is told that it asked for more."""

from dataclasses import dataclass
from http import HTTPStatus

from jaxbart.errors import JaxbartError

TEXT_GENERATION_TOKENS = 256  # The default of that task's pipeline in `transformers`.
RECORDING_BYTES = 26 * 2**20  # OpenAI's limit on a file, and room for the rest of its form.


class Refusal(JaxbartError):
    """An error with an HTTP status of its own. Any other `JaxbartError` is a 400."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Limits:
    """docs/serving.md lists them."""

    body_bytes: int = 4 * 2**20
    arriving_bytes: int = 256 * 2**20  # Of all the bodies that are still being sent.
    body_seconds: float = 30.0
    stalled_seconds: float = 10.0  # To send the headers, or to read more of an answer.
    requests: int = 256  # Running or waiting.
    inputs: int = 2048  # In one request: texts, sentences, samples, labels or candidates.
    translated_characters: int = 2**18
    audio_seconds: int = 3600
    beams: int = 8
    input_tokens: int = 2048  # Or the model's maximum length, if that is smaller.
    new_tokens: int = 512
    scored_tokens: int = 2**17  # In one request, with the likeliest tokens at each place.
    programs: int = 8  # Kinds of search that stay compiled, besides the checkpoint's own.


def require_at_most(limit: int, value: int, what: str) -> None:
    if value > limit:
        raise JaxbartError(f"This server allows at most {limit:,} {what}, not {value:,}.")
