"""What happens around every request: the key, the limits, a client that leaves, and counting."""

import asyncio
import secrets
import time
from collections.abc import Callable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxbart.serving.limits import Limits, Refusal
from jaxbart.serving.metrics import Metrics
from jaxbart.serving.responses import error_response, request_warnings
from jaxbart.serving.threads import request_bytes

_OPEN_PATHS = ("/health", "/docs", "/openapi.json")  # These need no key.
_CLIENT_LEFT = 499  # Not a status that is sent, but the one that logs commonly use.
_MOST_WARNINGS, _LONGEST_WARNING = 4, 1000
_SMALL_BODY = 2**16


class Gate:
    """ASGI middleware. It refuses a request as early as it can, and ends it if its client goes."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        limits: Limits,
        metrics: Metrics,
        api_key: str | None,
        require_ready: Callable[[], None],
    ) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._api_key, self._require_ready = api_key, require_ready
        self._open_requests = self._arriving_bytes = 0
        metrics.open_requests.set_function(lambda: self._open_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, warned = time.perf_counter(), _CLIENT_LEFT, list[str]()
        request_warnings.set(warned)

        async def send_with_warnings(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                distinct = list(dict.fromkeys(warned))[:_MOST_WARNINGS]
                escaped = (text.encode("unicode_escape")[:_LONGEST_WARNING] for text in distinct)
                message["headers"] = [*message["headers"], *((b"x-warning", x) for x in escaped)]
            await send(message)

        try:
            await self._handle(scope, receive, send_with_warnings)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            await error_response(scope["path"], error)(scope, receive, send_with_warnings)
        # The route, and not the path, or clients could add labels without end.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(time.perf_counter() - start)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _OPEN_PATHS:
            self._require_key(Headers(scope=scope))
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        self._require_ready()
        # A request takes its place in the queue only once it is whole, so slow senders hold none.
        body = await self._read_body(Request(scope, receive))
        if self._open_requests >= self._limits.requests:
            message = f"The queue is full, with {self._open_requests} requests; try again shortly."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)
        self._open_requests += 1
        request_bytes.set(len(body))
        try:
            await self._answer_while_connected(scope, body, receive, send)
        finally:
            self._open_requests -= 1

    def _require_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is missing or wrong; send it as Authorization: Bearer KEY."
            raise Refusal(HTTPStatus.UNAUTHORIZED, message)

    async def _read_body(self, request: Request) -> bytes:
        seconds, body = self._limits.body_seconds, bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    self._check_size(len(body))
        except TimeoutError:
            message = f"The body did not arrive in {seconds:g} seconds; send it again."
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
        finally:
            self._arriving_bytes -= len(body)
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            message = f"The body is over {self._limits.body_bytes:,} bytes; send less at once."
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        # Small bodies pass, so that those who fill the buffers cannot shut others out.
        if self._arriving_bytes > self._limits.arriving_bytes and size > _SMALL_BODY:
            message = "Too many large bodies are arriving at once; try again shortly."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)

    async def _answer_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        is_complete = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_complete
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        answering = asyncio.ensure_future(self._app(scope, inbox.get, send_and_note))
        # After the body, all that can arrive is the news that the exchange is over.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not (answering.done() or is_complete):
                raise ClientDisconnect
            await answering
        finally:
            answering.cancel()
            leaving.cancel()
