"""Clients of livesub's own interfaces. Each sends PCM audio and returns the German text."""

import json

import httpx2
from grpc.aio import insecure_channel
from websockets.asyncio.client import connect

from livesub.client import Client, Session
from livesub.v1.api_pb2 import TranslateRequest
from livesub.v1.api_pb2_grpc import GatewayStub
from tests.support.audio_files import encode_wav


def split_pcm(pcm, size=32000):
    return (pcm[start : start + size] for start in range(0, len(pcm), size))


async def translate_via_grpc(server, pcm: bytes) -> str:
    requests = [TranslateRequest(session=Session(target_langs=["de"]))]
    requests += (TranslateRequest(pcm=chunk) for chunk in split_pcm(pcm))
    async with insecure_channel(server.grpc_address) as channel:
        return "".join([reply.commit.text async for reply in GatewayStub(channel).Translate(requests)])


async def translate_via_python_client(server, pcm: bytes) -> str:
    async with Client(server.grpc_address) as client:
        return "".join([commit.text async for commit in client.translate(pcm, Session(target_langs=["de"]))])


async def translate_via_websocket(server, pcm: bytes) -> str:
    async def send_audio(_http, session_path):
        # The server acknowledges the close frame only after it has read all preceding audio.
        address = f"ws://{server.http_address}{session_path}/audio"
        async with connect(address, compression=None, ping_interval=None, close_timeout=None) as socket:
            for chunk in split_pcm(pcm):
                await socket.send(chunk)

    return await _translate_in_session(server, send_audio)


async def translate_via_upload(server, pcm: bytes) -> str:
    async def send_audio(http, session_path):
        (await http.put(f"{session_path}/media", content=encode_wav(pcm).getvalue())).raise_for_status()

    return await _translate_in_session(server, send_audio)


async def _translate_in_session(server, send_audio):
    async with httpx2.AsyncClient(base_url=f"http://{server.http_address}", timeout=None) as http:
        created = (await http.post("/v1/sessions", json={"to": ["de"]})).raise_for_status()
        await send_audio(http, session_path := f"/v1/sessions/{created.json()['id']}")
        events = (await http.get(f"{session_path}/languages/de/events")).raise_for_status()
    return join_event_text(events.text)


def join_event_text(events):
    return "".join(json.loads(line[6:])["text"] for line in events.split("\n") if line.startswith("data: "))


NATIVE_INTERFACES = [translate_via_grpc, translate_via_python_client, translate_via_websocket, translate_via_upload]
