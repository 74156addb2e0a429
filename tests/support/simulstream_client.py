"""Minimal clients for simulstream's WebSocket and HTTP protocols."""

import base64
import json
import uuid

import httpx2
from websockets.asyncio.client import connect

from livesub.messages.audio import decode_pcm


def connect_websocket(server):
    return connect(f"ws://{server.http_address}/simulstream", ping_timeout=None, compression=None)


async def stream_audio(socket, pcm, chunk_bytes=3200):
    """Send all of `pcm` before reading any reply, as simulstream's client does. Return each reply's text."""
    for offset in range(0, len(pcm), chunk_bytes):
        await socket.send(pcm[offset : offset + chunk_bytes])
    await socket.send('{"end_of_stream": true}')
    replies = []
    while "end_of_processing" not in (reply := json.loads(await socket.recv())):
        replies.append(reply["new"])
    return replies


async def translate_via_simulstream(server, pcm: bytes) -> str:
    async with connect_websocket(server) as socket:
        await socket.send('{"target_lang": "de"}')
        return "".join(await stream_audio(socket, pcm))


def encode_waveform(pcm):
    return base64.b64encode(decode_pcm(pcm).tobytes()).decode()


async def translate_via_simulstream_http(server, pcm: bytes) -> str:
    body = {"session_id": uuid.uuid4().hex}
    async with httpx2.AsyncClient(base_url=f"http://{server.http_address}/simulstream", timeout=60) as http:
        chunk_bytes = round((await http.get("/speech_chunk_size")).json()["speech_chunk_size"] * 16000) * 2
        (await http.put("/target_language", json=body | {"language": "de"})).raise_for_status()
        replies = [
            await http.post(
                "/process_chunk", json=body | {"waveform": encode_waveform(pcm[offset : offset + chunk_bytes])}
            )
            for offset in range(0, len(pcm), chunk_bytes)
        ]
        replies.append(await http.post("/end_of_stream", json=body))
    return "".join(reply.raise_for_status().json()["new_string"] for reply in replies)
