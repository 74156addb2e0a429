"""`livesub serve` and `livesub service`: runs services and their network listeners in one process."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Collection
from typing import Self

from fastapi import FastAPI
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from livesub.app.health_monitor import HealthMonitor
from livesub.app.service_container import WORKER_SERVICES, ServiceContainer, open_bus
from livesub.bus.base import Bus
from livesub.config.settings import Settings
from livesub.gateway import pages
from livesub.gateway.adapters import openai_files, openai_realtime, sidecar, simulstream, whisper_streaming
from livesub.gateway.api import http_api
from livesub.gateway.api.grpc_api import GatewayService, SessionsService
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.publisher import http_api as subscriber_api
from livesub.publisher.service import Publisher
from livesub.runtime.tasks import TaskSet, wait_for_first
from livesub.transport import auth_middleware, http_app, listeners
from livesub.transport.auth import Authorizer
from livesub.v1.api_pb2_grpc import (
    add_GatewayServicer_to_server,
    add_PublisherServicer_to_server,
    add_SessionsServicer_to_server,
)

log = logging.getLogger(__name__)

ALL_SERVICES = (*WORKER_SERVICES, "publisher", "gateway")
GIL_SWITCH_INTERVAL_S = 0.0002  # After each system call, the event loop waits this long for a busy thread.
TCP_HOST = "127.0.0.1"  # Ignores the `host` setting, because the TCP protocol has no tokens.
STANDALONE_PUBLISHER_PORTS = {"port": 8082, "grpc_port": 50052}  # Distinct from the gateway's defaults.


class Server:
    """Runs `services` during an `async with` block. Port 0 in the settings selects a free port."""

    def __init__(self, container: ServiceContainer, services: Collection[str] = ALL_SERVICES) -> None:
        self._container, self._services, self._settings = container, services, container.settings
        self._cleanup = contextlib.AsyncExitStack()
        self._tasks = TaskSet()
        self._ready = asyncio.Event()
        self._health, self._grpc_services = health.aio.HealthServicer(), list[str]()
        self.http_address = self.grpc_address = self.tcp_address = self.health_address = ""

    async def __aenter__(self) -> Self:
        settings, enter_context = self._settings, self._cleanup.enter_async_context
        if serves_api := "gateway" in self._services or "publisher" in self._services:
            listeners.check_exposure(settings)
        try:
            self._bus = bus = await enter_context(open_bus(settings, settings.store == "disk"))
            self._cleanup.push_async_callback(self._container.close)
            self._cleanup.push_async_callback(self._tasks.cancel_tasks)
            self._monitor = HealthMonitor(bus, watches_services="gateway" in self._services)
            self._monitor.checks.append(self._container.list_problems)
            self._tasks.start_task(self._monitor.update_metrics())
            if (port := settings.health_port) is not None:
                health_app = http_app.create_app(bus, self._ready, self._monitor.list_problems)
                self.health_address = await enter_context(
                    listeners.run_http_server(health_app, settings, port, tls=False)
                )
            manager = SessionManager(bus, settings, self._tasks) if "gateway" in self._services else None
            if serves_api:
                # A gateway also serves subscribers, because its console needs them on the same port.
                authorizer, publisher = Authorizer(bus, settings), Publisher(bus)
                self.routes = self._create_app(bus, authorizer, manager, publisher)
                middleware = auth_middleware.AuthMiddleware(self.routes, authorizer, settings)
                self.http_address = await enter_context(
                    listeners.run_http_server(middleware, settings, self._get_port("port"))
                )
                await self._start_grpc_server(authorizer, manager, publisher)
            if manager and (port := settings.tcp_port) is not None:
                listener = self._cleanup.enter_context(listeners.open_listener(TCP_HOST, port))
                await enter_context(whisper_streaming.run_tcp_server(manager, listener))
                self.tcp_address = listeners.format_address(TCP_HOST, listener.getsockname()[1])
            bus.warming_up = True
            await self._container.register_services(bus, self._services)
            await self._container.preload_models(self._services)
            bus.warming_up = False
            if manager:
                self._monitor.checks.append(manager.list_problems)
                await manager.start_sessions()
            # Cancel the sessions before the listeners close, so that a sender's disconnection does not end them.
            self._cleanup.push_async_callback(self._tasks.cancel_tasks)
        except BaseException:
            await self._cleanup.aclose()
            raise
        await self._set_ready(True)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._set_ready(False)
        await self._cleanup.aclose()

    async def wait_for_failure(self) -> None:
        """Raise the first failure that requires a restart of the process."""
        await wait_for_first(*(owner.wait_for_failure() for owner in (self._tasks, self._bus.tasks, self._container)))

    async def _set_ready(self, ready: bool) -> None:
        self._ready.set() if ready else self._ready.clear()
        for name in ("", *self._grpc_services):
            await self._health.set(name, HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING)

    def _get_port(self, setting: str) -> int:
        if "gateway" in self._services or setting in self._settings.model_fields_set:
            return int(getattr(self._settings, setting))
        return STANDALONE_PUBLISHER_PORTS[setting]

    def _create_app(
        self, bus: Bus, authorizer: Authorizer, manager: SessionManager | None, publisher: Publisher
    ) -> FastAPI:
        app = http_app.create_app(bus, self._ready, self._monitor.list_problems)
        app.include_router(subscriber_api.create_router(publisher))
        app.include_router(pages.create_router())
        if manager:
            app.include_router(http_api.create_operate_router(manager, authorizer))
            app.include_router(http_api.create_send_router(manager))
            app.include_router(http_api.create_watch_router(manager, authorizer))
            for adapter in (simulstream, openai_files, openai_realtime, sidecar):
                app.include_router(adapter.create_router(manager))
        return app

    async def _start_grpc_server(
        self, authorizer: Authorizer, manager: SessionManager | None, publisher: Publisher
    ) -> None:
        server, self.grpc_address = listeners.create_grpc_server(
            authorizer, self._settings, self._get_port("grpc_port")
        )
        if manager:
            add_GatewayServicer_to_server(GatewayService(manager), server)
            add_SessionsServicer_to_server(SessionsService(manager, authorizer), server)
        add_PublisherServicer_to_server(publisher, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = ["Gateway", "Sessions", "Publisher"] if manager else ["Publisher"]
        self._grpc_services = [f"livesub.v1.{name}" for name in names]
        reflection.enable_server_reflection(
            [*self._grpc_services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        await self._set_ready(False)
        await server.start()
        self._cleanup.push_async_callback(server.stop, 0)


async def run_services(settings: Settings, services: Collection[str]) -> None:
    listeners.raise_file_limit()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
    async with Server(ServiceContainer(settings), services) as server:
        addresses = {
            "HTTP": server.http_address,
            "gRPC": server.grpc_address,
            "TCP": server.tcp_address,
            "health": server.health_address,
        }
        endpoints = [f"{kind} on {address}" for kind, address in addresses.items() if address]
        log.info("ready: %s", ", ".join([*services, *endpoints]))
        await server.wait_for_failure()
