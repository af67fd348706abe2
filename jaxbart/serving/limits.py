"""What one request may ask of the server, and how it is told that it asked for more."""

from dataclasses import dataclass
from http import HTTPStatus

from jaxbart.errors import JaxbartError


class Refusal(JaxbartError):
    """An error with an HTTP status of its own. Any other `JaxbartError` is a 400."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Limits:
    """docs/serving.md lists them."""

    body_bytes: int = 2**20
    body_seconds: float = 30.0
    requests: int = 256  # Running or waiting.
    inputs: int = 64  # Texts, or zero-shot labels, in one request.
    sentences: int = 2048  # To translate, in one request.
    beams: int = 8  # Also samples of one input, and candidates for a mask.
    new_tokens: int = 512
    programs: int = 8  # Decoding programs that requests may add to those compiled at the start.


def require_at_most(limit: int, value: int, what: str) -> None:
    if value > limit:
        raise JaxbartError(f"This server allows at most {limit:,} {what}, not {value:,}.")
