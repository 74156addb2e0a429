"""Sends input in real time, and resumes at another gateway after a failure."""

import asyncio
import contextlib
import itertools
import json
import math
import time

import nats.errors
from nats.js import JetStreamContext
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from livesub.bus import subjects
from livesub.messages.audio import BYTES_PER_MS
from livesub.runtime.tasks import wait_for_first
from livesub.v1.messages_pb2 import TimedWords
from tests.chaos import script
from tests.chaos.replicas import Replica

FRAME_BYTES = 160 * BYTES_PER_MS
READ_TIMEOUT_S = 2


class RealtimeSender:
    """Its clock starts at construction, and its input ends at `end_ms`."""

    def __init__(self) -> None:
        self._started_at, self.end_ms = time.monotonic(), math.inf

    @property
    def now_ms(self) -> int:
        return round((time.monotonic() - self._started_at) * 1000)

    async def send_words(self, session_id: str, jetstream: JetStreamContext) -> None:
        for index, word in enumerate(script.generate_words()):
            await self._sleep_until(word.end_ms)
            message = TimedWords(words=[word], last=word.end_ms >= self.end_ms)
            subject, headers = subjects.get_words_log(session_id).subject, {"Nats-Msg-Id": f"{session_id}.{index}"}
            while True:
                with contextlib.suppress(nats.errors.Error):
                    await jetstream.publish(subject, message.SerializeToString(), timeout=1, headers=headers)
                    break
                await asyncio.sleep(0.1)
            if message.last:
                return

    async def send_audio(self, session_id: str, gateways: list[Replica], pcm: bytes) -> None:
        """Send `pcm` in a loop."""
        for gateway in itertools.cycle(gateways):
            url = f"ws://{gateway.http}/v1/sessions/{session_id}/audio?resume=true"
            with contextlib.suppress(OSError, WebSocketException):
                socket = await connect(url, open_timeout=READ_TIMEOUT_S, ping_interval=None, proxy=None)
                try:
                    sent_bytes = (await _receive_message(socket))["received_bytes"]
                    await wait_for_first(self._send_frames(socket, pcm, sent_bytes), _monitor_acknowledgements(socket))
                    await socket.close()
                    return
                finally:
                    socket.transport.abort()  # A normal close would end the session.
            await asyncio.sleep(0.1)

    async def _send_frames(self, socket: ClientConnection, pcm: bytes, sent_bytes: int) -> None:
        while (size := int(min(FRAME_BYTES, self.end_ms * BYTES_PER_MS - sent_bytes))) > 0:
            frame = pcm[sent_bytes % len(pcm) : sent_bytes % len(pcm) + size]
            sent_bytes += len(frame)
            await self._sleep_until(sent_bytes // BYTES_PER_MS)
            await socket.send(frame)

    async def _sleep_until(self, at_ms: int) -> None:
        await asyncio.sleep((at_ms - self.now_ms) / 1000)


async def _receive_message(socket: ClientConnection) -> dict[str, int]:
    async with asyncio.timeout(READ_TIMEOUT_S):
        return json.loads(await socket.recv())


async def _monitor_acknowledgements(socket: ClientConnection) -> None:
    """Raise `TimeoutError` when the gateway stops acknowledging."""
    while True:
        await _receive_message(socket)
