"""Subscribers that resume at another publisher after a failure."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncGenerator, Callable

import httpx2
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from livesub.client import Client, Commit
from livesub.errors import LivesubError
from tests.chaos.replicas import Replica

READ_TIMEOUT_S = 2  # Longer than any pause in the script.
TRANSPORTS = ("gRPC", "SSE", "WebSocket")


class Subscriber:
    def __init__(self, session_id: str, lang: str, transport: str, publishers: list[Replica]) -> None:
        self.session_id, self.lang, self.name = session_id, lang, f"{session_id}/{lang} over {transport}"
        self._transport, self._publishers = transport, publishers
        self._path = f"/v1/sessions/{session_id}/languages/{lang}"
        self.commits: list[Commit] = []
        self.latest_audio_ms = 0  # `audio_ms` of the latest commit that has text.

    async def collect_commits(self) -> None:
        if self._transport == "gRPC":
            commits = self._read_grpc()
        else:
            commits = self._read_with_failover(self._read_sse if self._transport == "SSE" else self._read_websocket)
        async with contextlib.aclosing(commits):
            async for commit in commits:
                self.commits.append(commit)
                if commit.text:
                    self.latest_audio_ms = commit.audio_ms
                if commit.error:
                    raise LivesubError(f"{self.name}: {commit.error}")
                if commit.last:
                    return
        raise LivesubError(f"{self.name}: the stream ended before the last commit")

    async def _read_grpc(self) -> AsyncGenerator[Commit]:
        async with Client(*(publisher.grpc for publisher in self._publishers)) as client:
            async for commit in client.subscribe(self.session_id, self.lang):
                yield commit

    async def _read_with_failover(self, read: Callable[[str], AsyncGenerator[str]]) -> AsyncGenerator[Commit]:
        for publisher in itertools.cycle(self._publishers):
            with contextlib.suppress(OSError, httpx2.HTTPError, WebSocketException):
                async with contextlib.aclosing(read(publisher.http)) as messages:
                    async for message in messages:
                        yield Commit(**json.loads(message))
            await asyncio.sleep(0.1)

    async def _read_sse(self, address: str) -> AsyncGenerator[str]:
        headers = {"Last-Event-ID": str(self.commits[-1].seq)} if self.commits else {}
        async with (
            httpx2.AsyncClient(timeout=READ_TIMEOUT_S, trust_env=False, verify=False) as http,
            http.stream("GET", f"http://{address}{self._path}/events", headers=headers) as events,
        ):
            async for line in events.aiter_lines():
                if line.startswith("data: "):
                    yield line.removeprefix("data: ")

    async def _read_websocket(self, address: str) -> AsyncGenerator[str]:
        url = f"ws://{address}{self._path}/ws?from_seq={self.commits[-1].seq + 1 if self.commits else 0}"
        async with connect(url, open_timeout=READ_TIMEOUT_S, close_timeout=0, proxy=None) as socket:
            while True:
                async with asyncio.timeout(READ_TIMEOUT_S):
                    message = await socket.recv()
                yield str(message)
