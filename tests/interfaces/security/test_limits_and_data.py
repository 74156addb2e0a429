"""Access restrictions and limits for authorized callers, and the data that the server stores and logs."""

import asyncio
import contextlib
import logging
from urllib.parse import quote

import grpc
import m3u8
import nats
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from livesub.bus.subjects import RETENTION
from livesub.client import Client, Output, Plan, Session
from livesub.config import limits
from livesub.errors import ForbiddenError, TooLargeError, UsageError
from livesub.gateway.sessions import session_controller
from livesub.runtime import tracing
from livesub.transport import listeners
from livesub.v1.api_pb2 import SubscribeRequest
from livesub.v1.api_pb2_grpc import PublisherStub
from tests.support.audio_files import encode_wav
from tests.support.credentials import OPERATE, SEND, TOKENS, make_auth_headers, run_session_to_end
from tests.support.scripted import ScriptedDraftGenerator, create_scripted_container, synthesize_speech
from tests.support.server import connect_audio_socket, get_transcript_text, run_server, wait_until

SESSION, LANGUAGE = "/v1/sessions/talk", "/v1/sessions/talk/languages/de"
MEDIA_PLAYLIST = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n"


@contextlib.asynccontextmanager
async def run_mock_origin():
    """Yield an HTTP server that serves its `files` and `redirects`, and records the `requested` paths."""

    async def handle_request(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            server.requested.append(path := (await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            body = server.files.get(path, "").encode()
            head = f"302 Found\r\nLocation: {server.redirects[path]}" if path in server.redirects else "200 OK"
            writer.write(f"HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)

    async with await asyncio.start_server(handle_request, "127.0.0.1", 0) as server:
        server.files, server.redirects, server.requested = {}, {}, []
        server.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        server.url = f"http://{server.host}"
        yield server


@pytest.mark.parametrize("link_type", ["redirect", "variant", "segment", "redirected segment"])
async def test_feed_and_output_do_not_follow_links_to_disallowed_host(link_type):
    async with run_mock_origin() as allowed, run_mock_origin() as other, run_server(allow_hosts=allowed.host) as http:
        allowed.redirects["/redirect"] = allowed.redirects["/moved.ts"] = f"{other.url}/x"
        allowed.files = {
            "/variant": f"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{other.url}/x.m3u8\n",
            "/segment": MEDIA_PLAYLIST.format(f"{other.url}/x.ts"),
            "/redirected%20segment": MEDIA_PLAYLIST.format("moved.ts"),
        }
        url = f"{allowed.url}/{quote(link_type)}"
        response = await http.post("/v1/sessions", json={"feed": url})
        assert (response.status_code, "not an allowed host" in response.text) == (403, True)
        outputs = {"web": {"kind": "hls", "playlist": url, "delay_s": 0}}
        (await http.post("/v1/sessions", json={"id": "talk", "outputs": outputs})).raise_for_status()

        async def has_rejection():
            return "not an allowed host" in (await http.get(SESSION)).json()["outputs"]["web"]["trouble"]

        await wait_until(has_rejection)
        assert allowed.requested and not other.requested


async def test_api_cannot_read_or_write_local_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (recording := tmp_path / "private.wav").write_bytes(encode_wav(synthesize_speech("Private.")).getvalue())
    (words := tmp_path / "darn").write_text("hello")
    (directory := tmp_path / "out").mkdir()
    (directory / "link").symlink_to(tmp_path)
    async with run_server(output_dir=directory) as http, Client(http.server.grpc_address) as client:
        for url in (str(recording), recording.as_uri(), f"file://127.0.0.1{recording}"):
            for plan in (Plan(feed={"url": url}), Plan(outputs={"a": Output(kind="hls", playlist=url)})):
                with pytest.raises(ForbiddenError, match="only network URLs"):
                    await client.create(plan)
        for path in (f"{tmp_path}/a.srt", "../a.srt", "link/a.srt"):
            with pytest.raises(ForbiddenError, match="outside"):
                await client.create(Plan(outputs={"a": Output(kind="file", lang="de", path=path)}))
        await client.create(Plan(id="waiting"))
        for listing in (
            MEDIA_PLAYLIST.format(recording) + "#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile {recording}\n",
        ):
            assert (await http.put("/v1/sessions/waiting/media", content=listing)).status_code == 400
        await run_session_to_end(http, blocklist=words.name)  # `blocklist` is a path only in the TOML file.
        assert await get_transcript_text(http, "talk") == "HELLO THERE."
        assert (await http.get("/console/..%2F..%2Ferrors.py")).status_code == 404


@pytest.mark.parametrize("name", ["*", ">", "talk.commit", "a b", "../talk", "a\\b", "talk\n", "ü", "x" * 65])
@pytest.mark.slow
async def test_names_with_wildcards_or_separators_are_rejected(nats_server, name):
    async with run_server(nats=nats_server) as http, Client(http.server.grpc_address) as client:
        await run_session_to_end(http)
        for call in (
            client.create(Plan(id=name)),
            anext(client.translate(b"", Session(id=name))),
            client.transcript(name, "de"),
            client.transcript("talk", name),
            client.set_output("talk", name, Output(kind="file", lang="de", path="a.srt")),
            client.delete(name),
        ):
            with pytest.raises(UsageError, match=r"valid name|pattern|language"):
                await call
        assert (await http.delete(f"/v1/sessions/{quote(name, '')}")).status_code in (400, 404)
        assert await get_transcript_text(http, "talk") == "HELLO THERE."


async def test_hls_master_propagates_watch_token_only_to_subtitle_urls():
    async with run_mock_origin() as video, run_server(allow_hosts=video.host, **TOKENS) as http:
        video.files["/video.m3u8"] = MEDIA_PLAYLIST.format("0.ts")
        watch_token = await run_session_to_end(
            http, outputs={"web": {"kind": "hls", "playlist": f"{video.url}/video.m3u8", "delay_s": 0}}
        )

        async def fetch_text(link):
            response = await http.get(f"{SESSION}/outputs/web/{link}", headers=make_auth_headers(""))
            return response.is_success and response.text

        master = m3u8.loads(await wait_until(lambda: fetch_text(f"master.m3u8?token={watch_token}")))
        assert m3u8.loads(await fetch_text(master.playlists[0].uri)).segments.uri == [f"{video.url}/0.ts"]
        (segment,) = m3u8.loads(await fetch_text(master.media[0].uri)).segments.uri
        assert (await fetch_text(segment)).startswith("WEBVTT")
        assert not await fetch_text(segment.partition("?")[0])


async def test_logs_and_traces_contain_no_text_or_token(nats_url, caplog, monkeypatch):
    class FailingDraftGenerator(ScriptedDraftGenerator):
        def translate_words(self, request):
            return {}[request.source[0]]

    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("test"))
    caplog.set_level(logging.INFO)
    container = create_scripted_container(
        draft_generator={"de": ScriptedDraftGenerator(), "fr": FailingDraftGenerator()}, nats=nats_url, **TOKENS
    )
    async with run_server(container) as http:
        watch_token = await run_session_to_end(
            http, text="Zebra zebra.", to="de,fr", trace=True, glossary="en,de\nzebra,Zebra"
        )
        async with connect(f"ws://{http.server.http_address}{LANGUAGE}/ws?token={watch_token}") as socket:
            assert "ZEBRA" in await socket.recv()
        with pytest.raises(InvalidStatus):
            await connect(f"ws://{http.server.http_address}{LANGUAGE}/ws?token={SEND}")
        assert "KeyError" in (await http.get(f"{SESSION}/languages/fr/events")).text
    recorded = caplog.text + "".join(span.to_json() for span in spans.get_finished_spans())
    assert "KeyError" in caplog.text and '"policy"' in recorded
    assert not [secret for secret in ("zebra", watch_token, SEND, OPERATE) if secret in recorded.lower()]


async def list_streams(url):
    """Return stream stream's configuration and stored subjects."""
    async with await nats.connect(url) as client:
        streams = client.jetstream()
        names = [stream.config.name for stream in await streams.streams_info()]
        return [await streams.stream_info(name, subjects_filter=">") for name in names]


async def test_every_stream_limits_its_size_or_each_of_its_logs(nats_server):
    async with run_server(nats=nats_server):
        streams = await list_streams(nats_server)
    assert len(streams) == len(RETENTION)
    configs = [stream.config for stream in streams]
    assert all((config.max_bytes > 0 < config.max_age) or config.max_msgs_per_subject > 0 for config in configs)


@pytest.mark.slow
async def test_deleting_live_session_through_another_gateway_removes_all_logs(nats_server):
    async with (
        run_mock_origin() as video,
        run_server(nats=nats_server, allow_hosts=video.host) as http,
        run_server(nats=nats_server) as other,
    ):
        video.files["/video.m3u8"] = MEDIA_PLAYLIST.format("0.ts")
        outputs = {"web": {"kind": "hls", "playlist": f"{video.url}/video.m3u8", "delay_s": 0}}
        await http.post("/v1/sessions", json={"id": "talk", "to": "de,fr", "outputs": outputs})

        async def has_master_status(status):
            return (await http.get(f"{SESSION}/outputs/web/master.m3u8")).status_code == status

        async with connect_audio_socket(http, "talk") as socket:
            await socket.send(synthesize_speech("One two. <2000> Three"))
            await wait_until(lambda: get_transcript_text(http, "talk", "fr"))
            await wait_until(lambda: has_master_status(200))
            (await http.delete(f"{SESSION}/languages/fr")).raise_for_status()
            assert (await other.delete(SESSION)).status_code == 204
        await wait_until(lambda: has_master_status(404))
        assert not [subject for stream in await list_streams(nats_server) for subject in stream.state.subjects or ()]


async def test_session_with_blocked_model_can_be_deleted(nats_url, monkeypatch):
    monkeypatch.setattr(session_controller, "END_TIMEOUT_S", 0.2)
    requested = asyncio.Event()

    class BlockingDraftGenerator(ScriptedDraftGenerator):
        async def generate_drafts(self, request):
            requested.set()
            yield await asyncio.Future()

    async with run_server(create_scripted_container(draft_generator=BlockingDraftGenerator(), nats=nats_url)) as http:
        await http.post("/v1/sessions", json={"id": "talk"})
        await http.put(f"{SESSION}/media", content=encode_wav(synthesize_speech("One two three.")).getvalue())
        await requested.wait()
        assert (await http.delete(SESSION)).status_code == 204
        assert (await http.get("/v1/sessions")).json() == []


@pytest.mark.parametrize(
    ("path", "size", "token", "status"),
    [("media", 2**20 + 1, SEND, b"413"), ("glossary", 8 * 2**20 + 1, OPERATE, b"413"), ("media", 100, "wrong", b"401")],
)
async def test_request_is_rejected_before_its_body_is_sent(path, size, token, status):
    async with run_server(max_upload_mib=1, **TOKENS) as http:
        await http.post("/v1/sessions", json={"id": "talk"})
        reader, writer = await asyncio.open_connection(*http.server.http_address.split(":"))
        with contextlib.closing(writer):
            writer.write(f"PUT {SESSION}/{path}?token={token} HTTP/1.1\r\n".encode())
            writer.write(f"Host: localhost\r\nContent-Length: {size}\r\n\r\n".encode())
            assert (await reader.readline()).split()[1] == status


async def test_chunked_upload_and_messages_have_size_limits():
    async def generate_body():
        for _ in range(17):
            yield bytes(2**16)

    async with run_server(max_upload_mib=1) as http, Client(http.server.grpc_address) as client:
        await client.create(Plan(id="talk"))
        assert (await http.put(f"{SESSION}/media", content=generate_body())).status_code == 413
        with pytest.raises(TooLargeError, match="4 MiB"):
            await client.set_blocklist("talk", "x" * limits.MAX_MESSAGE_BYTES)
        async with connect_audio_socket(http, "talk") as socket:
            with pytest.raises(ConnectionClosedError, match="1009"):
                await socket.send(bytes(limits.MAX_MESSAGE_BYTES + 2))
                await socket.recv()


async def test_rate_limited_anonymous_requests_do_not_block_operator(monkeypatch):
    monkeypatch.setattr(limits, "WINDOW_S", 60)
    async with run_server(max_requests_per_s=1, **TOKENS) as http:
        responses = [await http.get("/v1/sessions", headers=make_auth_headers(f"guess{n}")) for n in range(61)]
        assert [response.status_code for response in responses] == [401] * 60 + [503]
        assert "1 requests a second" in responses[-1].text
        assert (await http.get("/v1/sessions")).status_code == 200


async def test_subscriber_limit_is_shared_and_disconnect_releases_capacity():
    async with run_server(max_subscribers=1) as http, grpc.aio.insecure_channel(http.server.grpc_address) as channel:
        await http.post("/v1/sessions", json={"id": "talk"})
        async with connect(f"ws://{http.server.http_address}{LANGUAGE}/ws"):
            response = await http.get(f"{LANGUAGE}/events")
            assert (response.status_code, "limit of 1 subscribers" in response.text) == (503, True)
            call = PublisherStub(channel).Subscribe(SubscribeRequest(session_id="talk", lang="de"))
            assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

        async def has_capacity():
            return (await http.get(f"{LANGUAGE}/transcript")).is_success

        await wait_until(has_capacity)


@pytest.mark.slow
async def test_headers_timeout_closes_incomplete_request_but_not_idle_stream(monkeypatch):
    async with run_server() as http:
        await http.post("/v1/sessions", json={"id": "talk"})
        monkeypatch.setattr(listeners, "HEADERS_TIMEOUT_S", 2)
        async with connect_audio_socket(http, "talk") as socket, http.stream("GET", f"{LANGUAGE}/screens") as screens:
            reader, writer = await asyncio.open_connection(*http.server.http_address.split(":"))
            with contextlib.closing(writer):
                writer.write(b"GET /healthz HTTP/1.1\r\n")
                assert await reader.read() == b""
            await socket.send(synthesize_speech("Hello. <2000>"))
            await socket.close()
            assert b"HELLO." in await screens.aread()


async def test_head_request_for_event_stream_completes_and_releases_capacity():
    async with run_server(max_subscribers=1) as http:
        await http.post("/v1/sessions", json={"id": "talk"})
        for path in ("events", "screens"):
            response = await http.head(f"{LANGUAGE}/{path}")
            assert (response.status_code, response.content) == (200, b"")
        assert (await http.get(f"{LANGUAGE}/transcript")).status_code == 200


async def test_connection_over_limit_is_closed(monkeypatch):
    monkeypatch.setattr(listeners, "RESERVED_CONNECTIONS", 0)
    async with run_server(max_subscribers=1, max_sessions=1) as http:
        url = f"ws://{http.server.http_address}/simulstream"
        async with connect(url), connect(url):
            reader, writer = await asyncio.open_connection(*http.server.http_address.split(":"))
            with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
                writer.write(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert await reader.read() == b""
