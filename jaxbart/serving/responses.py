"""Errors, warnings and streams, in the form that each kind of client reads."""

import asyncio
import json
import logging
import re
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from jaxbart.errors import JaxbartError
from jaxbart.serving.limits import Refusal

_LONGEST_MESSAGE = 2000  # Messages quote what a client sent.
_UNION_BRANCH = re.compile(r"str|bool|constrained-str|.*\[.*\]")
# The tasks' errors give their remedies for the command line and for Python.
_FIELDS_FOR_FLAGS = {
    '--long truncate (in Python, long="truncate")': "truncate or truncation, if the route has one",
    "--from and --to (in Python, source_language and target_language)": "src_lang and tgt_lang",
}
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
request_warnings: ContextVar[list[str]] = ContextVar("request_warnings")


def json_response(content: Any) -> Response:
    """Pydantic writes a large array of floats many times faster than `json` does."""
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


def error_response(path: str, error: Exception) -> Response:
    status, body = _described(path, error)
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


def event_stream(path: str, events: AsyncGenerator[Any], last: str | None = None) -> Response:
    """Server-sent events, a JSON value in each, and then the `last` as it is."""

    async def lines() -> AsyncIterator[str]:
        try:
            async with aclosing(events):
                async for event in events:
                    yield f"data: {json.dumps(event)}\n\n"
                    await asyncio.sleep(0)  # A backlog of events must not hold up other clients.
            if last:
                yield f"data: {last}\n\n"
        except Exception as error:  # The status has been sent, so the error becomes an event.
            yield f"data: {json.dumps(_described(path, error)[1])}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


@contextmanager
def warnings_to_clients() -> Iterator[None]:
    """Meanwhile, a warning about a request goes to `request_warnings`, and is not printed."""
    with warnings.catch_warnings():
        # Otherwise Python would remember each distinct message for ever, to show it only once.
        warnings.filterwarnings("always", module=r"jaxbart\.")
        show = warnings.showwarning

        def keep(message: Warning | str, *place: Any, **more: Any) -> None:
            if (kept := request_warnings.get(None)) is None:
                show(message, *place, **more)
            else:
                kept.append(str(message))

        warnings.showwarning = keep
        yield


def _described(path: str, error: Exception) -> tuple[HTTPStatus, dict[str, Any]]:
    status, message = _status_and_message(error)
    message = message[:_LONGEST_MESSAGE]
    if path.startswith("/v1/"):
        kind = "invalid_request_error" if status.is_client_error else "server_error"
        return status, {"error": {"message": message, "type": kind, "code": status.name.lower()}}
    kind = "overloaded" if status == HTTPStatus.SERVICE_UNAVAILABLE else "generation"
    return status, {
        "error": message,
        "error_type": "validation" if status.is_client_error else kind,
    }


def _status_and_message(error: Exception) -> tuple[HTTPStatus, str]:
    match error:
        case Refusal():
            return error.status, str(error)
        case JaxbartError():
            message = str(error)
            for flags, fields in _FIELDS_FOR_FLAGS.items():
                message = message.replace(flags, fields)
            return HTTPStatus.BAD_REQUEST, message
        case RequestValidationError() | ValidationError():
            return HTTPStatus.BAD_REQUEST, " ".join(map(_fault, error.errors()[:3]))
        case HTTPException():
            return HTTPStatus(error.status_code), f"{error.detail}; /docs describes the routes."
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    return HTTPStatus.INTERNAL_SERVER_ERROR, "The request failed; the server's log says why."


def _fault(fault: Any) -> str:
    # Pydantic also names the branch of a union that it tried, such as "list[str]".
    steps = (str(step) for step in fault["loc"] if step != "body")
    place = ".".join(step for step in steps if not _UNION_BRANCH.fullmatch(step))
    if not place or (fault["type"] == "json_invalid" and place.isdecimal()):
        return "The body must be a JSON object, sent with Content-Type: application/json."
    if fault["type"] == "extra_forbidden" or fault.get("ctx", {}).get("max_length") == 0:
        return f"This server does not support {place}; leave it out."
    return f"{place}: {fault['msg']}."
