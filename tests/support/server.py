"""A server with scripted models, and an HTTP client for it."""

import asyncio
import contextlib

import httpx2
from websockets.asyncio.client import connect

from livesub.app.server import ALL_SERVICES, Server
from tests.support.scripted import create_scripted_container


@contextlib.asynccontextmanager
async def run_server(container=None, services=ALL_SERVICES, **settings):
    """Yield an HTTP client that sends the operate token, if one is set. Its `server` attribute is the `Server`."""
    container = container or create_scripted_container(**settings)
    token = container.settings.operate_token
    headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
    async with (
        Server(container, services) as server,
        httpx2.AsyncClient(base_url=f"http://{server.http_address}", headers=headers, timeout=60) as http,
    ):
        http.server = server
        yield http


def connect_audio_socket(http, session_id, **options):
    return connect(f"ws://{http.server.http_address}/v1/sessions/{session_id}/audio", **options)


def connect_sender(http):
    """Connect a resumable sender to the session `talk`."""
    return connect(f"ws://{http.server.http_address}/v1/sessions/talk/audio?resume=true")


async def get_status(http, session_id="talk"):
    return (await http.get(f"/v1/sessions/{session_id}")).raise_for_status().json()


async def get_transcript_text(http, session_id, lang="de"):
    response = await http.get(f"/v1/sessions/{session_id}/languages/{lang}/transcript?format=text")
    return " ".join(response.raise_for_status().text.split())


async def wait_until(predicate, timeout_s=30):
    """Poll the async `predicate` and return its first truthy result. Raise `TimeoutError` after `timeout_s`."""
    async with asyncio.timeout(timeout_s):
        while not (result := await predicate()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return result
