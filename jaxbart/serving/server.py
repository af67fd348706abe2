"""Compile, answer, and stop in good order."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from jaxbart.serving.app import create_app
from jaxbart.serving.responses import request_warnings, warnings_to_clients
from jaxbart.serving.service import Service


class Server:
    """Serves a model on a socket from `listen`. With an `api_key`, requests must bring it."""

    def __init__(self, service: Service, listener: socket.socket, api_key: str | None) -> None:
        self._service, self._listener = service, listener
        app = create_app(service, api_key)
        config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False)
        self._uvicorn = uvicorn.Server(config)

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until SIGTERM, Ctrl-C or `stop`, and then finish the requests in hand."""
        with warnings_to_clients(), self._service:
            asyncio.run(self._serve(on_ready))

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        warming = asyncio.create_task(self._warm_up(on_ready))
        await self._uvicorn.serve([self._listener])
        if warming.done():
            warming.result()

    async def _warm_up(self, on_ready: Callable[[], None]) -> None:
        request_warnings.set([])  # Those about made-up inputs are for no one.
        try:
            await self._service.warm_up()
        except Exception:
            self.stop()
            raise
        on_ready()
