"""Host, origin, token and size checks for every HTTP and WebSocket request, before routing and reading its body."""

import contextlib
import ipaddress
import re
from urllib.parse import urlsplit

from fastapi import HTTPException, Response
from fastapi.requests import HTTPConnection
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from livesub.config.limits import ConcurrencyLimiter
from livesub.config.settings import Settings
from livesub.errors import ForbiddenError, LivesubError
from livesub.runtime.error_logging import log_unhandled_error
from livesub.transport.access_restrictions import is_loopback, matches_host_pattern
from livesub.transport.auth import Authorizer, Permission, parse_bearer_token
from livesub.transport.http_app import create_error_response

MAX_BODY_MIB = 8

_SESSION = "/v1/sessions/(?P<session_id>[^/]+)"
_UPLOAD = re.compile(f"PUT {_SESSION}/media|POST /v1/audio/translations")
# Patterns of "METHOD path", where a WebSocket's method is WS. Any other request requires `Permission.OPERATE`.
_RULES = [
    (Permission.NONE, re.compile(r"GET /(|overlay|console/[^/]+|healthz|readyz|openapi\.json)")),
    (Permission.WATCH, re.compile(f"(GET|WS) {_SESSION}/languages/(?P<lang>[^/]+)/(events|screens|transcript|ws)")),
    (Permission.WATCH, re.compile(f"GET {_SESSION}/outputs/[^/]+/[^/]+")),
    (Permission.SEND, _UPLOAD),
    (Permission.SEND, re.compile(f"WS ({_SESSION}/audio|/v1/realtime/translations|/v1/sidecar)")),
    (Permission.SEND, re.compile("[A-Z]+ /simulstream(/[^/]*)?")),
]
# simulstream's HTTP proxy cannot set a header, and appends its method names to the URL.
_TOKEN_IN_PATH = re.compile("/token/([^/]+)(/simulstream/.*)")


def get_required_permission(method: str, path: str) -> tuple[Permission, str, str]:
    """Return the permission, and the session id and the language in `path` if the matching rule has them."""
    for permission, pattern in _RULES:
        if match := pattern.fullmatch(f"{'GET' if method == 'HEAD' else method} {path}"):
            return permission, match.groupdict().get("session_id") or "", match.groupdict().get("lang") or ""
    return Permission.OPERATE, "", ""


class AuthMiddleware:
    def __init__(self, app: ASGIApp, authorizer: Authorizer, settings: Settings) -> None:
        self._app, self._authorizer, self._settings = app, authorizer, settings
        self._upload_limiter = ConcurrencyLimiter(settings.max_sessions, "uploads")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        cors_headers = {"Vary": "Origin"}
        response_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal response_started
            response_started = True
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(cors_headers)
            await send(message)

        try:
            await self._handle_request(scope, receive, send_with_headers, cors_headers)
        except LivesubError as error:
            if not response_started:
                await create_error_response(error, scope["path"])(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            log_unhandled_error(error)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send, cors_headers: dict[str, str]) -> None:
        request = HTTPConnection(scope)
        headers, method = request.headers, scope.get("method", "WS")
        token = request.query_params.get("token") or parse_bearer_token(headers.get("authorization", ""))
        if match := _TOKEN_IN_PATH.fullmatch(scope["path"]):
            token, scope["path"] = match.groups()
        preflight_method = method == "OPTIONS" and headers.get("access-control-request-method")
        required, session_id, lang = get_required_permission(preflight_method or method, scope["path"])
        self._check_host(headers.get("host", ""))
        if (origin := headers.get("origin")) is not None:
            self._check_origin(origin, headers.get("host", ""), required)
            cors_headers["Access-Control-Allow-Origin"] = origin
        if preflight_method:
            cors_headers["Access-Control-Allow-Methods"] = preflight_method
            cors_headers["Access-Control-Allow-Headers"] = headers.get("access-control-request-headers", "")
            return await Response(status_code=204)(scope, receive, send)
        is_upload = _UPLOAD.fullmatch(f"{method} {scope['path']}")
        if scope["type"] == "http":
            receive = _limit_body_size(receive, headers, self._settings.max_upload_mib if is_upload else MAX_BODY_MIB)
        address = request.client.host if request.client else ""
        async with self._authorizer.authorize_request(required, token, address, session_id, lang):
            with self._upload_limiter.acquire_slot() if is_upload else contextlib.nullcontext():
                await self._app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """Prevent DNS rebinding: `host` must be an IP address or one of the server's configured names."""
        name = _parse_hostname(f"//{host}")
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(name)
            return
        server_names = ("localhost", self._settings.host, *self._settings.server_names)
        if host and not any(matches_host_pattern(name, pattern) for pattern in server_names):
            raise ForbiddenError(f"host name {name[:80]!r} is not allowed: add it to --server-names")

    def _check_origin(self, origin: str, host: str, required: Permission) -> None:
        if origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}", *self._settings.allow_origins):
            return
        if required is Permission.WATCH and (self._authorizer.has_tokens or is_loopback(_parse_hostname(origin))):
            return
        raise ForbiddenError(f"origin {origin[:80]!r} is not allowed: add it to --allow-origins")


def _parse_hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _limit_body_size(receive: Receive, headers: Headers, max_mib: int) -> Receive:
    declared_bytes, received_bytes = int(headers.get("content-length", 0)), 0

    def check_size(byte_count: int) -> None:
        if byte_count > max_mib << 20:  # FastAPI would turn any other exception into status 400.
            raise HTTPException(413, f"the request is over the limit of {max_mib} MiB")

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        check_size(declared_bytes)
        message = await receive()
        check_size(received_bytes := received_bytes + len(message.get("body", b"")))
        return message

    return receive_within_limit
