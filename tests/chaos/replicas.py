"""Runs each replica of a service in a separate process."""

import asyncio
import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import uvloop
from opentelemetry import trace
from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider

from livesub.app.server import ALL_SERVICES, Server
from livesub.app.service_container import ServiceContainer
from tests.chaos.ports import find_stable_port

# Forked from a process that has imported everything, so that a restart does not starve the others.
_FORKSERVER = multiprocessing.get_context("forkserver")
_FORKSERVER.set_forkserver_preload(
    ["tests.chaos.faults", "tests.chaos.embedded", "tests.chaos.real_models", "tests.chaos.soak"]
)


class Replica:
    def __init__(
        self, service: str, log_path: Path, container_factory: Callable[..., ServiceContainer], **settings: Any
    ) -> None:
        self.service, self._log_path, self._container_factory = service, log_path, container_factory
        self._settings = {"port": find_stable_port(), "grpc_port": find_stable_port(), **settings}
        self.http, self.grpc = (f"127.0.0.1:{self._settings[port]}" for port in ("port", "grpc_port"))
        self.last_active_at = _FORKSERVER.RawValue(ctypes.c_double)
        self._ready = _FORKSERVER.RawValue(ctypes.c_bool)

    def start_process(self) -> None:
        self._ready.value, self.last_active_at.value = False, 0
        vars(self).pop("process", None)  # `self` is pickled for the child, and a Process cannot be.
        process = _FORKSERVER.Process(target=self._run_child, daemon=True)
        process.start()
        self.process = process

    async def wait_until_ready(self) -> None:
        async with asyncio.timeout(240):
            while not self._ready.value:
                if not self.process.is_alive():
                    raise RuntimeError(f"{self.service} did not start: see {self._log_path}")
                await asyncio.sleep(0.02)

    def send_signal(self, signal_number: signal.Signals) -> None:
        if self.process.is_alive() and self.process.pid:
            os.kill(self.process.pid, signal_number)

    async def wait_until_exited(self) -> None:
        async with asyncio.timeout(60):
            while self.process.is_alive():  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    def _run_child(self) -> None:
        with self._log_path.open("a") as log:
            os.dup2(log.fileno(), 2)
        logging.basicConfig(format="%(asctime)s %(process)d %(name)s: %(message)s")
        logging.getLogger("livesub").setLevel(logging.INFO)
        provider = TracerProvider()
        provider.add_span_processor(_ActivityTracker(self))
        trace.set_tracer_provider(provider)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # As the CLI does.
        with contextlib.suppress(KeyboardInterrupt):
            uvloop.run(self._run_server())
        os._exit(0)

    async def _run_server(self) -> None:
        async with Server(
            self._container_factory(**self._settings), ALL_SERVICES if self.service == "serve" else [self.service]
        ):
            self._ready.value = True
            await asyncio.Event().wait()


class _ActivityTracker(SpanProcessor):
    """Records when the replica last started a span of its service."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def on_start(self, span: Span, parent_context: object = None) -> None:
        if span.name == self._replica.service:
            self._replica.last_active_at.value = time.monotonic()


@contextlib.asynccontextmanager
async def run_replicas(
    directory: Path, replica_count: int, container_factory: Callable[..., ServiceContainer], **settings: Any
) -> AsyncIterator[dict[str, list[Replica]]]:
    replicas = {
        service: [
            Replica(service, directory / f"{service}-{index}.log", container_factory, **settings)
            for index in range(replica_count)
        ]
        for service in ALL_SERVICES
    }
    all_replicas = [replica for group in replicas.values() for replica in group]
    with contextlib.ExitStack() as cleanup:
        for replica in all_replicas:
            replica.start_process()
            cleanup.callback(replica.send_signal, signal.SIGKILL)
            if replica is all_replicas[0]:  # The first replica creates the JetStream streams.
                await replica.wait_until_ready()
        for replica in all_replicas:
            await replica.wait_until_ready()
        yield replicas
