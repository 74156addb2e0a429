"""HTTP and gRPC listeners, with TLS and connection limits."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

import grpc
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from livesub.config import certificates
from livesub.config.limits import MAX_MESSAGE_BYTES
from livesub.config.settings import Settings
from livesub.errors import UsageError, convert_os_error
from livesub.runtime.tasks import cancel_and_wait
from livesub.transport.access_restrictions import is_loopback
from livesub.transport.auth import Authorizer
from livesub.transport.auth_interceptor import AuthInterceptor

log = logging.getLogger(__name__)

HEADERS_TIMEOUT_S = 30.0
GRACE_PERIOD_S = 0.5  # For requests in progress at shutdown.
RESERVED_CONNECTIONS = 4000  # In addition to `max_subscribers` and `max_sessions`.


def check_exposure(settings: Settings) -> None:
    """Require tokens, and warn without TLS, if the API listens on an address other than loopback."""
    if is_loopback(settings.host):
        return
    if not settings.has_tokens:
        raise UsageError(f"{settings.host!r} is not loopback, so it needs tokens: set LIVESUB_OPERATE_TOKEN")
    if not settings.tls_cert:
        log.warning("tokens and text are sent in clear: set --tls-cert and --tls-key, or use a proxy with TLS")


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_listener(host: str, port: int) -> socket.socket:
    with convert_os_error(f"cannot listen on {format_address(host, port)}"):
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def raise_file_limit() -> None:
    """Raise the soft limit on open files. The usual 1,024 is too low for 1,000 subscribers."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft_limit, 65536 if hard_limit < 0 else hard_limit), hard_limit)
        )


def _get_max_connections(settings: Settings) -> int:
    return settings.max_subscribers + settings.max_sessions + RESERVED_CONNECTIONS


def _validate_tls_files(settings: Settings) -> tuple[Path, Path] | None:
    """Return the certificate and key files, or None if TLS is not configured."""
    if not (certificate := settings.tls_cert):
        return None
    key = settings.tls_key or certificate
    certificates.load_certificate_chain(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), certificate, key)
    return certificate, key


def _create_protocol_class(max_connections: int) -> type[H11Protocol]:
    class ConnectionLimitProtocol(H11Protocol):
        """Adds what uvicorn lacks: a limit that also closes idle connections, and a timeout for request headers.

        This class and `run_http_server` use uvicorn's internals, so pyproject.toml bounds its version.
        """

        _headers_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._restart_headers_timer()
            if len(self.connections) > max_connections:
                transport.abort()

        def on_response_complete(self) -> None:
            self._restart_headers_timer()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_headers_timer()
            super().connection_lost(exc)

        def _cancel_headers_timer(self) -> None:
            if self._headers_timer:
                self._headers_timer.cancel()

        def _restart_headers_timer(self) -> None:
            self._cancel_headers_timer()
            self._headers_timer = self.loop.call_later(HEADERS_TIMEOUT_S, self._close_idle_connection)

        def _close_idle_connection(self) -> None:
            if self in self.connections and (not self.cycle or self.cycle.response_complete):
                self.transport.close()

    return ConnectionLimitProtocol


@contextlib.asynccontextmanager
async def run_http_server(app: ASGIApp, settings: Settings, port: int, tls: bool = True) -> AsyncIterator[str]:
    """Serve `app` during the block, and yield the bound address."""
    certificate, key = (_validate_tls_files(settings) if tls else None) or (None, None)

    async def run_app(scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(asyncio.CancelledError):  # At shutdown. uvicorn would log a traceback.
            await app(scope, receive, send)

    config = uvicorn.Config(
        run_app,
        http=_create_protocol_class(_get_max_connections(settings)),
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=10,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_ping_timeout=None,  # Under back-pressure, a sender's pong is queued behind its audio.
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    config.load()
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)  # At INFO it logs queries, which contain tokens.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with open_listener(settings.host, port) as listener:
        # Accepted sockets inherit this. uvloop sets it too, but asyncio skips sockets from `socket.create_server`.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await server.startup([listener])  # `serve()` would replace the signal handlers.
        try:
            yield format_address(settings.host, listener.getsockname()[1])
        finally:
            await asyncio.wait([shutdown := asyncio.create_task(server.shutdown([listener]))], timeout=GRACE_PERIOD_S)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)
            await cancel_and_wait(server.server_state.tasks)
            await shutdown


def create_grpc_server(authorizer: Authorizer, settings: Settings, port: int) -> tuple[grpc.aio.Server, str]:
    """Return a server that is bound but not started, and its address."""
    max_connections = _get_max_connections(settings)
    options = [
        ("grpc.so_reuseport", 0),  # By default, it would share the port and the clients of another server.
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_allowed_incoming_connections", max_connections),
    ]
    tls_files, address = _validate_tls_files(settings), format_address(settings.host, port)
    open_listener(settings.host, port).close()  # Raises a one-line error if the port is in use.
    server = grpc.aio.server(
        interceptors=[AuthInterceptor(authorizer)], options=options, maximum_concurrent_rpcs=max_connections
    )
    if tls_files:
        certificate, key = (file.read_bytes() for file in tls_files)
        port = server.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)]))
    else:
        port = server.add_insecure_port(address)
    return server, format_address(settings.host, port)
