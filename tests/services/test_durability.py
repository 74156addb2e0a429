"""`livesub serve` without NATS, and declared sessions, across restarts. `make chaos` kills real processes."""

import asyncio
import contextlib
import json
import os
import resource
import sqlite3
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from livesub.bus import subjects
from livesub.client import Client, Plan, Session
from livesub.errors import LivesubError, UsageError
from livesub.gateway.sessions import retention
from livesub.v1.messages_pb2 import Owner
from tests.support.audio_files import encode_wav
from tests.support.commit_logs import wait_for_condition
from tests.support.scripted import create_scripted_container, synthesize_speech
from tests.support.server import (
    connect_audio_socket,
    connect_sender,
    get_status,
    get_transcript_text,
    run_server,
    wait_until,
)

TALK = "We open a new library in the spring. It has a garden on the roof. Come and see it."
PCM = synthesize_speech(TALK)
TOKEN = "operate-0123456789abcdef"


async def run_talk(http, **plan):
    (await http.post("/v1/sessions", json={"id": "talk", **plan})).raise_for_status()
    await http.put("/v1/sessions/talk/media", content=encode_wav(PCM).read())
    await http.get("/v1/sessions/talk/languages/de/events")


def list_stored_paths(pattern="*"):
    return list(Path(os.environ["XDG_STATE_HOME"]).rglob(pattern))


def read_stored_bytes():
    return b"".join(path.read_bytes() for path in list_stored_paths() if path.is_file())


async def test_session_output_and_subscriber_continue_after_a_restart(tmp_path):
    plan = {"id": "talk", "outputs": {"record": {"kind": "file", "lang": "de", "path": "talk.srt"}}}
    async with contextlib.AsyncExitStack() as senders, run_server(output_dir=tmp_path) as http:
        (await http.post("/v1/sessions", json=plan)).raise_for_status()
        socket = await senders.enter_async_context(connect_sender(http))
        await socket.send(PCM[: len(PCM) * 2 // 3])
        await wait_until(lambda: get_transcript_text(http, "talk"))
        lines = (await http.get("/v1/sessions/talk/languages/de/transcript?format=jsonl")).text.splitlines()
        received = [json.loads(line) for line in lines]
    async with run_server(output_dir=tmp_path) as http:
        async with connect_sender(http) as socket:
            await socket.send(PCM[json.loads(await socket.recv())["received_bytes"] :])
        events = await http.get(
            "/v1/sessions/talk/languages/de/events", headers={"Last-Event-ID": str(received[-1]["seq"])}
        )
        received += [json.loads(line[5:]) for line in events.text.splitlines() if line.startswith("data:")]
        assert "".join(commit["text"] for commit in received) == TALK.upper()
        expected = (await http.get("/v1/sessions/talk/languages/de/transcript?format=srt")).text
        await wait_for_condition(lambda: (tmp_path / "talk.srt").read_text() == expected)


async def test_ended_session_and_watch_link_survive_until_deleted():
    async with run_server(operate_token=TOKEN) as http:
        await run_talk(http)
        status = await get_status(http)
    assert b"GARDEN" in read_stored_bytes()
    assert PCM[:2000] not in read_stored_bytes()
    assert not any(path.stat().st_mode & 0o077 for path in list_stored_paths("sessions/**"))
    async with run_server(operate_token=TOKEN) as http:
        assert await get_status(http) == status
        assert await get_transcript_text(http, "talk") == TALK.upper()
        await http.delete("/v1/sessions/talk")
        assert b"garden" not in read_stored_bytes().lower()


async def test_audio_is_stored_only_until_it_is_transcribed():
    async with run_server() as http:
        await http.post("/v1/sessions", json={"id": "talk"})
        async with connect_audio_socket(http, "talk") as socket:
            await socket.send(PCM * 10)

            async def is_transcribed():
                return (await get_status(http))["audio_ms"] > len(PCM) * 10 // 32 - 1000

            await wait_until(is_transcribed)
            async with contextlib.aclosing(http.server._bus.read_log(subjects.get_audio_log("talk"))) as batches:
                assert len(await anext(batches)) < 12


async def test_servers_do_not_share_state_and_memory_stores_nothing(tmp_path):
    async with run_server(store="memory") as http:
        await run_talk(http)
    assert not read_stored_bytes()
    async with run_server() as first, run_server() as second, run_server(state_dir=tmp_path):
        await run_talk(first)
        assert (await second.get("/v1/sessions")).json() == []
        with pytest.raises(UsageError, match="another server is using"):
            await run_server(state_dir=tmp_path).__aenter__()


async def test_damaged_file_is_set_aside_and_a_later_format_is_refused(tmp_path):
    async with run_server(state_dir=tmp_path) as http:
        await run_talk(http)
    (tmp_path / "sessions/other.sqlite").write_bytes(b"not a database" * 100)
    async with run_server(state_dir=tmp_path) as http:
        assert await get_transcript_text(http, "talk") == TALK.upper()
    assert list(tmp_path.glob("sessions/other.damaged-*"))
    with contextlib.closing(sqlite3.connect(tmp_path / "sessions/talk.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(LivesubError, match="needs a later release"):
        await run_server(state_dir=tmp_path).__aenter__()


async def test_session_and_file_complete_after_the_disk_was_full(tmp_path):
    async def has_outage():
        return "cannot use state_dir" in (await http.get("/healthz")).text

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with run_server(output_dir=tmp_path) as http:
        outputs = {"record": {"kind": "file", "lang": "de", "path": "later/talk.srt"}}
        await http.post("/v1/sessions", json={"id": "talk", "outputs": outputs})
        async with connect_audio_socket(http, "talk") as socket:
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
                await socket.send(PCM)
                await wait_until(has_outage)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await http.get("/v1/sessions/talk/languages/de/events")
        assert "cannot write talk.srt" in (await get_status(http))["outputs"]["record"]["trouble"]
        (tmp_path / "later").mkdir()
        assert await get_transcript_text(http, "talk") == TALK.upper()
        expected, path = (
            (await http.get("/v1/sessions/talk/languages/de/transcript?format=srt")).text,
            tmp_path / "later/talk.srt",
        )
        await wait_for_condition(lambda: path.exists() and path.read_text() == expected)


async def test_only_ended_sessions_expire(nats_url, monkeypatch):
    async def list_ids():
        return [status["id"] for status in (await http.get("/v1/sessions")).json()]

    async def has_expired():
        return await list_ids() == ["open"]

    monkeypatch.setattr(retention, "CHECK_INTERVAL_S", 0.05)
    async with run_server(nats=nats_url, retention_days=0.5 / 86400) as http:
        await http.post("/v1/sessions", json={"id": "open"})
        await run_talk(http)
        await wait_until(has_expired)


async def test_transcript_says_when_text_has_expired(monkeypatch):
    monkeypatch.setitem(subjects.RETENTION, "commit", replace(subjects.RETENTION["commit"], max_count=3))
    async with run_server() as http:
        await run_talk(http)
        response = await http.get(path := "/v1/sessions/talk/languages/de/transcript")
        assert (response.status_code, "no longer retained" in response.text) == (410, True)
        assert (await http.get(path, params={"allow_partial": True})).text.endswith("IT.\n")
        await wait_until(lambda: is_released(http))
        await http.server._bus.delete_log(subjects.get_commit_log("talk", "de"))
        assert (await http.get(path)).status_code == 410
        assert (await get_status(http))["state"] == "ended"
        assert (await http.delete("/v1/sessions/talk")).status_code == 204


async def is_released(http):
    return not await http.server._bus.list_session_ids("owner")


async def test_cancelled_creation_leaves_a_session_that_runs():
    async def load_slowly(*key):
        loading.set()
        await loaded.wait()
        return await get_model(*key)

    container, loading, loaded = create_scripted_container(to=[]), asyncio.Event(), asyncio.Event()
    get_model, container.draft_generators.get_model = container.draft_generators.get_model, load_slowly
    async with run_server(container) as http, Client(http.server.grpc_address) as client:
        creation = asyncio.create_task(client.create(Plan(id="talk", to=["de"])))
        await loading.wait()
        creation.cancel()
        await asyncio.sleep(0.1)
        loaded.set()

        async def upload_media():
            return (await http.put("/v1/sessions/talk/media", content=encode_wav(PCM).read())).is_success

        await wait_until(upload_media)
        assert "".join([commit.text async for commit in client.subscribe("talk", "de")]) == TALK.upper()


async def test_id_of_a_session_that_never_started_is_free_after_a_restart():
    async with run_server() as http:
        await http.server._bus.append_message(subjects.get_owner_log("talk"), Owner(holder=http.server._bus.holder))
    async with run_server() as http:
        await wait_until(lambda: is_released(http))
        await run_talk(http)


@pytest.mark.slow
async def test_sender_cannot_take_over_a_session_that_is_bound_to_a_connection(nats_server):
    async def generate_audio():
        yield PCM[:64_000]
        await wait_until(lambda: first.server._bus.list_session_ids("session"))
        with contextlib.suppress(Exception):
            async with connect_sender(second) as socket:
                await socket.recv()
        close_codes.append(socket.close_code)
        yield PCM[64_000:]

    close_codes = []
    async with (
        run_server(nats=nats_server) as first,
        run_server(services=["gateway"], nats=nats_server) as second,
        Client(first.server.grpc_address) as client,
    ):
        stream = client.translate(generate_audio(), Session(id="talk"))
        assert "".join([commit.text async for commit in stream]) == TALK.upper()
    assert close_codes == [4409]


async def test_deletion_closes_the_audio_socket_normally_and_threads_end(nats_url):
    async with run_server(nats=nats_url) as http:
        await run_talk(http)
        await wait_for_condition(lambda: "media" not in [thread.name for thread in threading.enumerate()])
        await http.post("/v1/sessions", json={"id": "open"})
        async with connect_audio_socket(http, "open") as socket:
            await socket.send(PCM)
            assert (await http.delete("/v1/sessions/open")).status_code == 204
            await socket.wait_closed()
        assert socket.close_code == 1000


async def test_shutdown_with_an_open_event_stream_logs_no_error(caplog):
    async with contextlib.AsyncExitStack() as streams, run_server() as http:
        await http.post("/v1/sessions", json={"id": "talk"})
        reader, writer = await asyncio.open_connection(*http.server.http_address.split(":"))
        streams.callback(writer.close)
        writer.write(b"GET /v1/sessions/talk/languages/de/screens HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"200" in await reader.readline()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
