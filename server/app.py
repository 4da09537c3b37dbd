"""The ASGI application: routes, middleware and error handlers."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ..corpus.encoders import TextEncoder
from .errors import APIError, handle_error
from .limits import Limits
from .middleware import AccessMiddleware
from .openai_routes import add_openai_routes
from .service import TRUNCATION_HEADER, EmbeddingService
from .tei_routes import add_embedding_routes, add_status_routes, add_tokenizer_routes

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")


class _BodyReleasingRoute(APIRoute):
    """Parses the body through a temporary `Request`, so that it is freed before a slow client reads the response."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            return await handler(Request(request.scope, request.receive))

        return handle_request


def create_app(
    encoder: TextEncoder,
    model_name: str = "grt",
    *,
    api_key: str | None = None,
    allowed_hosts: Sequence[str] | None = None,
    cors_origins: Sequence[str] = (),
    limits: Limits | None = None,
) -> FastAPI:
    """Build the application. `allowed_hosts=None` accepts any Host header."""
    service = EmbeddingService(encoder, model_name, limits or Limits())
    # FastAPI's documentation pages load remote scripts, and its telemetry records the text of invalid requests.
    telemetry: Any = dict.fromkeys(["tracing", "metrics", "logs", "operation_spans", "auto_configure"], False)
    app = FastAPI(title="grt serve", docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=telemetry)
    app.router.route_class = _BodyReleasingRoute
    for add_routes in (add_openai_routes, add_embedding_routes, add_tokenizer_routes, add_status_routes):
        add_routes(app, service)
    for error_class in (APIError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, handle_error)
    app.add_middleware(AccessMiddleware, service.limits, service.capacity, api_key, allowed_hosts)
    if cors_origins:  # added last, so it runs first: a preflight carries no API key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],  # OpenAI's JavaScript client sends X-Stainless-* headers
            allow_private_network=True,
            expose_headers=[TRUNCATION_HEADER, "Retry-After"],
        )
    return app
