"""The base FastAPI application: health, metrics, and the HTTP status of each error type."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, HTTPException, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from fastapi.requests import HTTPConnection
from fastapi.responses import JSONResponse, Response
from fastapi.telemetry import TelemetryConfig
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from livesub import errors
from livesub.bus.base import Bus
from livesub.config.validation import format_validation_error
from livesub.errors import LivesubError
from livesub.runtime.health import HealthCheck
from livesub.transport.auth import PermissionDeniedError, TokenError

_OPENAI_PATHS = ("/v1/audio/translations", "/v1/realtime/translations")  # OpenAI's clients ignore `detail`.
_STATUS_CODES = {
    errors.UsageError: 400,
    TokenError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.StateError: 409,
    errors.ExpiredError: 410,
    errors.TooLargeError: 413,
    errors.UnavailableError: 503,
    errors.OverloadedError: 503,
}


def get_http_status(error: LivesubError) -> int:
    return errors.lookup_by_error_type(error, _STATUS_CODES, 500)


def format_openai_error(error: LivesubError) -> dict[str, str | None]:
    error_type = "invalid_request_error" if isinstance(error, errors.UsageError) else "server_error"
    return {"message": str(error), "type": error_type, "param": None, "code": None}


def create_error_response(error: LivesubError, path: str) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, TokenError | PermissionDeniedError) else None
    body = {"error": format_openai_error(error)} if path in _OPENAI_PATHS else {"detail": str(error)}
    return JSONResponse(body, get_http_status(error), headers)


async def close_with_error(socket: WebSocket, error: LivesubError) -> None:
    """Close `socket` with code 4000 plus the HTTP status, and the first 123 bytes of the message as the reason."""
    await socket.close(4000 + get_http_status(error), str(error).encode()[:123].decode(errors="ignore"))


@contextlib.asynccontextmanager
async def accept_websocket(socket: WebSocket) -> AsyncIterator[None]:
    """Accept `socket`. A `LivesubError` from the block closes it with that error, and a disconnect ends the block."""
    await socket.accept()
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # Starlette raises the latter for a send after close.
        try:
            yield
        except LivesubError as error:
            await close_with_error(socket, error)


def create_app(bus: Bus, ready: asyncio.Event, list_problems: HealthCheck) -> FastAPI:
    # FastAPI's telemetry would record paths and queries, which contain tokens, and errors, which contain text.
    telemetry: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False, "operation_spans": False}
    app = FastAPI(title="livesub", docs_url=None, redoc_url=None, telemetry=telemetry)

    @app.get("/readyz", name="readyz")
    async def check_readiness() -> dict[str, str]:
        """200 only while this process can take work. For load balancers and supervisors."""
        if reason := bus.outage or ("" if ready.is_set() else "starting or stopping"):
            raise HTTPException(503, reason)
        return {"status": "ok"}

    @app.get("/healthz", name="healthz")
    async def check_health() -> dict[str, str]:
        """503 also while a service or a model gives no text. A failing feed or output is "degraded"."""
        await check_readiness()
        problems = dict.fromkeys(list_problems())
        detail = "; ".join(problem.message for problem in problems)
        if not all(problem.component.is_external for problem in problems):
            raise HTTPException(503, detail)
        return {"status": "degraded", "detail": detail} if problems else {"status": "ok"}

    @app.get("/metrics", name="metrics", response_class=Response)
    async def get_metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(LivesubError)
    async def handle_error(request: HTTPConnection, error: LivesubError) -> JSONResponse:
        return create_error_response(error, request.scope["path"])

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: HTTPConnection, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"detail": format_validation_error(error).removeprefix("body.")}, 400)

    return app
