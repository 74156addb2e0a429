"""The HTTP endpoints that simulstream's HttpProxySpeechProcessor calls. Every request has a JSON body."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import numpy as np
from fastapi import APIRouter, FastAPI, Request
from pydantic import Base64Bytes, BaseModel, Field

from livesub.errors import NotFoundError, OverloadedError, UsageError
from livesub.gateway.adapters.simulstream_session import (
    IncrementalOutput,
    SimulstreamSession,
    convert_to_pcm,
    get_chunk_ms,
    parse_json,
)
from livesub.gateway.sessions.session_manager import SessionManager

IDLE_TIMEOUT_S = 600.0


class ProxyRequest(BaseModel):
    session_id: str = Field(min_length=1, max_length=128)


class LanguageRequest(ProxyRequest):
    language: str = Field(min_length=1, max_length=64)


class ChunkRequest(ProxyRequest):
    waveform: Base64Bytes


class TokensRequest(ProxyRequest):
    tokens: list[str]


async def _read_body[M: ProxyRequest](request: Request, schema: type[M]) -> M:
    return parse_json(schema, await request.body())


@dataclass
class _ProxyClient:
    session: SimulstreamSession
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_used_s: float = field(default_factory=time.monotonic)


class _ClientRegistry:
    """The protocol has no disconnect message, so a client is evicted after `IDLE_TIMEOUT_S` without a request."""

    def __init__(self, manager: SessionManager) -> None:
        self._manager, self._clients = manager, dict[str, _ProxyClient]()
        self._timed_out_ids: deque[str] = deque(maxlen=16 * manager.settings.max_sessions)

    @contextlib.asynccontextmanager
    async def acquire_session(self, session_id: str) -> AsyncIterator[SimulstreamSession]:
        if session_id in self._timed_out_ids:
            self._timed_out_ids.remove(session_id)
            raise NotFoundError(f"idle timeout: the stream was closed after {IDLE_TIMEOUT_S:g} s without a request")
        if session_id not in self._clients:
            if len(self._clients) >= (max_clients := self._manager.settings.max_sessions):
                raise OverloadedError(f"this server is at its limit of {max_clients} clients")
            self._clients[session_id] = _ProxyClient(SimulstreamSession(self._manager))
        client = self._clients[session_id]
        async with client.lock:
            try:
                yield client.session
            finally:
                client.last_used_s = time.monotonic()

    @contextlib.asynccontextmanager
    async def run_eviction(self, _: FastAPI) -> AsyncIterator[None]:
        self._manager.tasks.start_task(self._evict_idle_clients())  # The server cancels it, or stops if it fails.
        try:
            yield
        finally:
            for client in list(self._clients.values()):
                await client.session.close_stream()

    async def _evict_idle_clients(self) -> None:
        while True:
            await asyncio.sleep(IDLE_TIMEOUT_S / 10)
            for session_id, client in list(self._clients.items()):
                if not client.lock.locked() and time.monotonic() - client.last_used_s > IDLE_TIMEOUT_S:
                    del self._clients[session_id]
                    if client.session.handle:
                        self._timed_out_ids.append(session_id)
                    await client.session.close_stream()


def create_router(manager: SessionManager) -> APIRouter:
    registry = _ClientRegistry(manager)
    router = APIRouter(prefix="/simulstream", lifespan=registry.run_eviction, include_in_schema=False)

    @router.get("/speech_chunk_size")
    async def get_speech_chunk_size() -> dict[str, float]:
        return {"speech_chunk_size": get_chunk_ms(manager.settings) / 1000}

    @router.put("/source_language", status_code=204)
    async def set_source_language(request: Request) -> None:
        body = await _read_body(request, LanguageRequest)
        async with registry.acquire_session(body.session_id) as session:
            session.set_languages(source=body.language)

    @router.put("/target_language", status_code=204)
    async def set_target_language(request: Request) -> None:
        body = await _read_body(request, LanguageRequest)
        async with registry.acquire_session(body.session_id) as session:
            session.set_languages(target=body.language)

    @router.post("/process_chunk")
    async def process_chunk(request: Request) -> IncrementalOutput:
        body = await _read_body(request, ChunkRequest)
        if len(body.waveform) % 4:
            raise UsageError("waveform: the length must be a multiple of 4 bytes (float32 samples)")
        pcm = convert_to_pcm(np.frombuffer(body.waveform, "<f4"))
        async with registry.acquire_session(body.session_id) as session:
            return await session.process_chunk(pcm)

    @router.post("/end_of_stream")
    async def finish_stream(request: Request) -> IncrementalOutput:
        body = await _read_body(request, ProxyRequest)
        async with registry.acquire_session(body.session_id) as session:
            return await session.finish_stream()

    @router.get("/tokens_to_string")
    async def join_tokens(request: Request) -> dict[str, str]:
        return {"tokens_as_string": "".join((await _read_body(request, TokensRequest)).tokens)}

    @router.post("/clear", status_code=204)
    async def close_stream(request: Request) -> None:
        body = await _read_body(request, ProxyRequest)
        async with registry.acquire_session(body.session_id) as session:
            await session.close_stream()

    return router
