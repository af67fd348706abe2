"""The ASGI application: the routes of both protocols, and the server's own."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxbart import __version__
from jaxbart.serving import huggingface, openai, openai_audio, openai_chat, reranking
from jaxbart.serving.gate import Gate
from jaxbart.serving.responses import error_response
from jaxbart.serving.service import Service


def create_app(service: Service, api_key: str | None) -> FastAPI:
    app = FastAPI(
        title="jaxbart",
        version=__version__,
        redoc_url=None,
        responses={"4XX": {"description": "The request was refused, and `error` says why."}},
    )
    app.state.service = service
    if service.runtime.config.source_features:
        app.include_router(openai_audio.router)
    else:
        app.include_router(huggingface.router_for(service.runtime))
        app.include_router(openai_chat.router)
        app.include_router(reranking.router)
    app.include_router(openai.router)

    @app.get("/health", tags=["Server"])
    async def health() -> dict[str, str]:
        """200 once the model's programs are compiled, and 503 until then."""
        service.require_ready()
        return {"status": "ready"}

    @app.get("/metrics", tags=["Server"])
    async def metrics() -> Response:
        """Counts and times, for Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # FastAPI would answer these two in a form of its own. All other errors reach the gate.
    @app.exception_handler(HTTPException)
    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(request.scope["path"], error)

    app.add_middleware(
        Gate,
        limits=service.limits,
        metrics=service.metrics,
        api_key=api_key,
        require_ready=service.require_ready,
    )
    return app
