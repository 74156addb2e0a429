"""Clients for WhisperLiveKit's sidecar protocol, whose input is words."""

import importlib.util
import json
import sys

from websockets.asyncio.client import connect


def import_whisperlivekit_client():
    """Import the client module without running the package's `__init__`, whose dependencies are not installed."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("whisperlivekit"))
    sys.modules.setdefault("whisperlivekit", package)
    return importlib.import_module("whisperlivekit.translation_alignatt")


def get_sidecar_url(server):
    return f"ws://{server.http_address}/v1/sidecar"


async def send_request(socket, **message):
    await socket.send(json.dumps(message))
    return json.loads(await socket.recv())


async def send_init(socket, **fields):
    return await send_request(socket, **{"type": "init", "protocol_version": 1, "target_lang": "de", **fields})


async def send_update(socket, words, is_final=False, utterance_id=0):
    return await send_request(socket, type="update", seq=1, utterance_id=utterance_id, words=words, is_final=is_final)


async def translate_via_sidecar(server, text):
    """Send one update per word and one utterance per sentence."""
    words, sentences = [], []
    async with connect(get_sidecar_url(server)) as socket:
        await send_init(socket)
        for word in text.split():
            words.append([word, None, None])
            reply = await send_update(socket, words, word[-1] in ".!?", len(sentences))
            if reply["final"]:
                words, sentences = [], [*sentences, reply["committed_text"]]
    return " ".join(sentences)
