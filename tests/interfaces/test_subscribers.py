"""The publisher, through real sockets."""

import contextlib
import json
import tracemalloc
from dataclasses import replace

import grpc
import httpx2
import pytest
from websockets import ConnectionClosedError, InvalidStatus
from websockets.asyncio.client import connect

from livesub.bus import subjects
from livesub.bus.memory import MemoryBus
from livesub.publisher.commit_cache import CommitCache
from livesub.transport import sse
from livesub.v1.api_pb2 import SubscribeRequest
from livesub.v1.api_pb2_grpc import PublisherStub
from livesub.v1.messages_pb2 import Session
from tests.support.commit_logs import CommitLogWriter, run_publisher, wait_for_condition

PATH = "/v1/sessions/talk/languages/de"
SPECIAL_TEXT = "<script>--></script>\n\ndata: 1\r\nid: 9\u2028ü"


@pytest.fixture
async def log():
    writer = CommitLogWriter(MemoryBus())
    await writer.create_session(removed_langs=["fr"])
    return writer


@pytest.fixture
async def server(log):
    async with run_publisher(log.bus) as server:
        yield server


@pytest.fixture
async def client(server):
    async with httpx2.AsyncClient(base_url=f"http://{server.http_address}", timeout=30) as client:
        yield client


def parse_events(body):
    """Parse the complete events in `body`."""
    blocks = [block.split("\n") for block in body.split("\n\n")[:-1] if not block.startswith(":")]
    return [dict(line.split(": ", 1) for line in block) for block in blocks]


def has_readers(log):
    return bool(log.bus._logs[subjects.get_commit_log("talk", "de").subject].readers)


async def test_events_resume_from_seq_and_return_204_after_end(log, client):
    await log.append_commit("eins")
    await log.append_commit(SPECIAL_TEXT, final=True)
    await log.append_commit(last=True, error="the model failed")
    all_events = parse_events((await client.get(f"{PATH}/events")).text)
    assert [event["id"] for event in all_events] == ["1", "2", "3"]
    assert json.loads(all_events[1]["data"])["text"] == SPECIAL_TEXT
    assert json.loads(all_events[2]["data"])["error"] == "the model failed"
    assert parse_events((await client.get(f"{PATH}/events?from_seq=2")).text) == all_events[1:]
    resumed = await client.get(f"{PATH}/events?from_seq=1", headers={"Last-Event-ID": "2"})
    assert parse_events(resumed.text) == all_events[2:]
    assert (await client.get(f"{PATH}/events", headers={"Last-Event-ID": "3"})).status_code == 204
    assert (await client.get(f"{PATH}/screens")).status_code == 204


async def test_idle_stream_sends_keepalives_and_is_released_on_disconnect(log, client, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_INTERVAL_S", 0.02)
    async with client.stream("GET", f"{PATH}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = response.aiter_lines()
        assert [await anext(lines) for _ in range(6)] == [":", ""] * 3
        assert has_readers(log)
    await wait_for_condition(lambda: not has_readers(log))


async def test_websocket_resumes_follows_and_closes_at_end(log, server):
    await log.append_commit("eins")
    await log.append_commit(SPECIAL_TEXT)
    async with connect(f"ws://{server.http_address}{PATH}/ws?from_seq=2") as socket:
        assert json.loads(await socket.recv())["text"] == SPECIAL_TEXT
        await log.append_commit(clear=True)
        await log.append_commit(last=True)
        cleared, last = [json.loads(message) async for message in socket]
    assert (cleared["clear"], last["last"], last["seq"], socket.close_code) == (True, True, 4, 1000)


async def test_screens_start_at_present_and_apply_layout_options(log, client):
    await log.append_commit("früher")
    async with client.stream("GET", f"{PATH}/screens?columns=10&token=x") as response:
        await log.append_commit("erste zweite")
        screens = []
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                screens.append(json.loads(line[6:])["lines"])
                if len(screens[-1]) == 2:
                    await log.append_commit(clear=True)
                    await log.append_commit(last=True)
    assert screens[-2:] == [["erste", "zweite"], []]


async def test_transcript_contains_commits_so_far(log, client):
    assert (await client.get(f"{PATH}/transcript")).text == ""
    await log.append_commit("Guten Tag.", start_ms=1000, end_ms=2000, final=True)
    assert (await client.get(f"{PATH}/transcript")).text == "Guten Tag.\n"
    for format in ("jsonl", "srt", "vtt", "ttml"):
        response = await client.get(f"{PATH}/transcript?format={format}")
        assert "Guten Tag." in response.text
        assert response.headers["content-disposition"] == f'attachment; filename="talk.de.{format}"'


async def test_routes_are_in_openapi_document(client):
    paths = (await client.get("/openapi.json")).json()["paths"]
    screens = paths["/v1/sessions/{session_id}/languages/{lang}/screens"]["get"]
    assert "text/event-stream" in screens["responses"]["200"]["content"]
    assert {"columns", "delay_s"} < {parameter["name"] for parameter in screens["parameters"]}


async def test_removed_language_stays_readable_and_invalid_requests_report_reason(log, client, server):
    await CommitLogWriter(log.bus, "fr").append_commit("Bonjour", final=True)
    assert (await client.get("/v1/sessions/talk/languages/French/transcript")).text == "Bonjour\n"
    for path, status, expected_detail in [
        ("/v1/sessions/other/languages/de/events", 404, "there is no session other"),
        ("/v1/sessions/talk/languages/it/screens", 404, "not translated into it"),
        (f"{PATH}/transcript?format=doc", 400, "format"),
        (f"{PATH}/events?from_seq=-1", 400, "from_seq"),
        (f"{PATH}/screens?rows=9", 400, "rows"),
    ]:
        response = await client.get(path)
        assert response.status_code == status and expected_detail in response.json()["detail"]
    with pytest.raises(InvalidStatus, match="404"):
        await connect(f"ws://{server.http_address}/v1/sessions/other/languages/de/ws")


async def test_expired_commits_are_an_error(log, client, server, monkeypatch):
    monkeypatch.setitem(subjects.RETENTION, "commit", replace(subjects.RETENTION["commit"], max_memory_log_bytes=99))
    for _ in range(20):
        await log.append_commit("Wort")
    response = await client.get(f"{PATH}/events?from_seq=1")
    assert response.is_error and "no longer retained" in response.json()["detail"]
    async with connect(f"ws://{server.http_address}{PATH}/ws?from_seq=1") as socket:
        with pytest.raises(ConnectionClosedError, match="no longer retained"):
            await socket.recv()


@contextlib.asynccontextmanager
async def subscribe_via(kind, server, client, from_seq):
    """Yield an async iterator of the received commits' seqs."""
    async with contextlib.AsyncExitStack() as stack:
        if kind == "sse":
            response = await stack.enter_async_context(client.stream("GET", f"{PATH}/events?from_seq={from_seq}"))
            yield (json.loads(line[6:])["seq"] async for line in response.aiter_lines() if line[:5] == "data:")
        elif kind == "ws":
            url = f"ws://{server.http_address}{PATH}/ws?from_seq={from_seq}"
            socket = await stack.enter_async_context(connect(url, compression=None))
            yield (json.loads(message)["seq"] async for message in socket)
        else:
            options = [("grpc.http2.bdp_probe", 0)]
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(server.grpc_address, options))
            call = PublisherStub(channel).Subscribe(SubscribeRequest(session_id="talk", lang="de", from_seq=from_seq))
            yield (commit.seq async for commit in call)


@pytest.mark.parametrize("kind", ["sse", "ws", "grpc"])
@pytest.mark.slow
async def test_stalled_subscriber_does_not_block_others_times_out_and_resumes(log, server, client, kind, monkeypatch):
    for _ in range(300):
        await log.append_commit("x" * 80_000)  # The total exceeds the socket buffers.
    await log.append_commit(last=True)
    monkeypatch.setattr(sse, "WRITE_TIMEOUT_S", 1.5)
    received = []
    async with subscribe_via(kind, server, client, 1) as stalled:
        received.append(await anext(stalled))
        async with subscribe_via(kind, server, client, 299) as other:
            assert [seq async for seq in other] == [299, 300, 301]
        await wait_for_condition(lambda: not has_readers(log))
        with pytest.raises((httpx2.RemoteProtocolError, ConnectionClosedError, grpc.aio.AioRpcError)):
            async for seq in stalled:
                received.append(seq)
    monkeypatch.setattr(sse, "WRITE_TIMEOUT_S", 30)
    async with subscribe_via(kind, server, client, received[-1] + 1) as resumed:
        received += [seq async for seq in resumed]
    assert received == list(range(1, 302))


async def test_lagging_subscriber_shares_cached_log(log):
    for _ in range(5000):
        await log.append_commit(" Wort")
    cache, session = CommitCache(log.bus), Session(id="talk")
    async with contextlib.aclosing(cache.follow_commits(session, "de", 0)) as first:
        await anext(first)
        tracemalloc.start()
        async with contextlib.aclosing(cache.follow_commits(session, "de", 0)) as second:
            await anext(second)
            allocated_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert allocated_bytes < 20 * 5000
