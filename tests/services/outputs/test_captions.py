"""The caption outputs, against local mocks written from the platforms' documentation."""

import asyncio
import base64
import contextlib
import hashlib
import json
import logging
import re
import socket
import traceback
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from websockets.asyncio.server import serve

from livesub.bus.memory import MemoryBus
from livesub.config.plans import CaptionOutput
from livesub.errors import ForbiddenError, UsageError
from livesub.outputs.captions import delivery, http_sinks, obs_sink
from livesub.outputs.output_context import OutputContext
from livesub.runtime import tracing
from livesub.runtime.tasks import cancel_and_wait
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Commit
from tests.support.caption_server import QUERY, SECRET, run_caption_server
from tests.support.commit_logs import CommitLogWriter, wait_for_condition
from tests.support.scripted import synthesize_speech
from tests.support.server import connect_audio_socket, run_server

pytestmark = pytest.mark.usefixtures("no_task_left")


class MockObsServer:
    """Implements the part of obs-websocket 5 that captions use."""

    def __init__(self):
        self.password, self.streaming, self.redirect = SECRET, True, False
        self.captions, self.connections, self.handshake_count = [], [], 0

    def process_request(self, connection, request):
        self.handshake_count += 1
        if self.redirect:
            response = connection.respond(302, "")
            response.headers["Location"] = "/elsewhere"
            return response

    async def handle_connection(self, connection):
        digest = self.password.encode()
        for suffix in (b"test-salt", b"test-challenge"):
            digest = base64.b64encode(hashlib.sha256(digest + suffix).digest())
        self.digest = digest.decode()
        hello = {"authentication": {"salt": "test-salt", "challenge": "test-challenge"}} if self.password else {}
        await connection.send(json.dumps({"op": 0, "d": {"rpcVersion": 1, **hello}}))
        identify = json.loads(await connection.recv())
        if identify["op"] != 1 or identify["d"].get("authentication") != (self.digest if hello else None):
            return await connection.close(4009)
        await connection.send(json.dumps({"op": 2, "d": {"negotiatedRpcVersion": 1}}))
        self.connections.append(connection)
        async for message in connection:
            request = json.loads(message)["d"]
            accepted = self.streaming and request["requestType"] == "SendStreamCaption"
            self.captions += [request.pop("requestData")["captionText"]] * accepted
            status = {"result": accepted, "code": 100 if accepted else 501}
            await connection.send(json.dumps({"op": 7, "d": {**request, "requestStatus": status}}))


@pytest.fixture
async def platform():
    async with run_caption_server() as mock:
        yield mock


@pytest.fixture
async def obs():
    mock, logger = MockObsServer(), logging.Logger("mock", logging.CRITICAL)
    async with serve(
        mock.handle_connection, "127.0.0.1", 0, process_request=mock.process_request, logger=logger
    ) as server:
        mock.url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/{SECRET}"
        yield mock


@pytest.fixture
def log():
    return CommitLogWriter(MemoryBus())


@pytest.fixture(autouse=True)
def _shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(delivery, "INITIAL_RETRY_DELAY_S", 0.01)
    monkeypatch.setattr(delivery, "MAX_RETRY_DELAY_S", 0.05)


@pytest.fixture(autouse=True)
def _assert_no_secret_is_logged(caplog):
    for logger in (None, "httpx2", "httpcore2", "websockets"):
        caplog.set_level(logging.DEBUG, logger)
    yield
    assert SECRET not in " ".join(record.getMessage() for record in caplog.get_records("call"))


@contextlib.asynccontextmanager
async def run_output(log, kind, url, **fields):
    """Yield the list of reported errors. On exit, end the log and wait for the output."""
    errors = []
    context = OutputContext(log.bus, "talk", AccessRestrictions(["127.0.0.1"]), errors.append)
    async with asyncio.TaskGroup() as group:
        group.create_task(
            delivery.deliver_captions(context, CaptionOutput(kind=kind, url=url, lang=log.lang, **fields))
        )
        await wait_for_condition(lambda: errors)
        yield errors
        await log.append_commit(last=True)
    assert SECRET not in " ".join(errors)


async def test_youtube_receives_timestamped_numbered_plain_text(log, platform):
    async with run_output(log, "youtube", platform.url):
        await log.append_commit("Grüße <br> <script>")
        await log.append_commit(" a-->b\n2027-01-02T12:00:06.873\r\nc", final=True)
    (first_seq, first_body), (second_seq, second_body) = platform.attempts
    assert second_seq == first_seq + 1 < 2**31
    assert platform.target == f"/closedcaption?{QUERY}&seq={second_seq}"
    assert platform.headers["content-type"] == "text/plain"
    timestamp, text, rest = first_body.split("\n")
    assert (text, rest) == ("Grüße \u2039br> <script>", "")
    assert re.fullmatch(r"[-\d]{10}T[:\d]{8}\.\d{3}", timestamp)
    assert abs(datetime.fromisoformat(timestamp + "Z") - datetime.now(UTC)).total_seconds() < 60
    assert second_body.split("\n")[1:] == [" a-->b 2027-01-02T12:00:06.873 c<br>", ""]


@pytest.mark.parametrize(("lang", "tag"), [("de", "de-DE"), ("ja", "jp-JP"), ("zh", "zh-CN")])
async def test_zoom_receives_its_language_tag_and_the_next_sequence_number(platform, lang, tag):
    platform.last_seq, log = 41, CommitLogWriter(MemoryBus(), lang)
    async with run_output(log, "zoom", platform.url):
        await log.append_commit("字幕 <script>\n-->", final=True)
    assert platform.accepted == {42: "字幕 <script> -->\n"}
    assert platform.target == f"/closedcaption?{QUERY}&seq=42&lang={tag}"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["youtube", "zoom"])
async def test_retry_preserves_sequence_number_body_and_order(log, platform, kind, monkeypatch):
    monkeypatch.setattr(delivery, "SEND_TIMEOUT_S", 1)
    platform.script = [400, 302, "lose", 200, "hang", 503]
    async with run_output(log, kind, platform.url) as errors:
        for word in ("eins", " zwei", " drei"):
            await log.append_commit(word)
    assert [body.split()[-1] for body in platform.accepted.values()] == ["eins", "zwei", "drei"]
    assert set(platform.attempts) == set(platform.accepted.items()) and platform.attempts == sorted(platform.attempts)
    assert all(cause in " ".join(errors) for cause in ("400", "302", "cannot reach", "did not answer", "503"))
    assert errors[-1] == ""


@pytest.mark.parametrize("kind", ["youtube", "zoom"])
async def test_late_or_resumed_output_repeats_no_caption(log, platform, kind, monkeypatch):
    async def send_one_caption(word, resumed):
        errors = []
        context = OutputContext(log.bus, "talk", report_error=errors.append, resumed=resumed)
        task = asyncio.create_task(
            delivery.deliver_captions(context, CaptionOutput(kind=kind, lang="de", url=platform.url))
        )
        await wait_for_condition(lambda: errors)
        await log.append_commit(word)
        await wait_for_condition(lambda: len(errors) > 1)
        await cancel_and_wait([task])

    await log.append_commit("früher")
    await send_one_caption("eins", resumed=False)
    # YouTube's sequence numbers come from the clock: advance it by 0.6 s.
    monkeypatch.setattr(http_sinks, "YOUTUBE_EPOCH_S", http_sinks.YOUTUBE_EPOCH_S - 0.6)
    await send_one_caption("zwei", resumed=True)
    assert [body.split()[-1] for body in platform.accepted.values()] == ["eins", "zwei"]


async def test_full_queue_drops_oldest_captions_and_reports_their_count(log, platform, monkeypatch, caplog):
    monkeypatch.setattr(delivery, "MAX_PENDING_CAPTIONS", 3)
    platform.script = [500] * 1000
    async with run_output(log, "zoom", platform.url) as errors:
        for number in range(10):
            await log.append_commit(f" {number}")
        await wait_for_condition(lambda: "captions dropped: 7" in errors[-1])
        platform.script.clear()
    assert list(platform.accepted.values()) == [" 7", " 8", " 9"]
    assert "after 7 were dropped" in caplog.text


async def test_unreachable_platform_does_not_prevent_output_from_ending(log, monkeypatch):
    monkeypatch.setattr(http_sinks.YouTubeSink, "caption_ttl_s", 0.3)
    with socket.socket() as non_listening:
        non_listening.bind(("127.0.0.1", 0))
        async with run_output(log, "youtube", f"http://127.0.0.1:{non_listening.getsockname()[1]}/?{QUERY}") as errors:
            await log.append_commit("eins")
    assert errors[-1] == "cannot reach YouTube: ConnectError (captions dropped: 1)"


async def test_caption_waits_for_video_delay_and_clear_discards_it(log, platform):
    async with run_output(log, "zoom", platform.url, delay_s=100):
        await log.append_commit("pünktlich", audio_ms=100_000, start_ms=0)
        await wait_for_condition(lambda: platform.accepted)
        await log.append_commit(" zurückgezogen", audio_ms=101_000, start_ms=100_000)
        await asyncio.sleep(0.2)
        await log.append_commit(clear=True)
        await log.append_commit("weiter", audio_ms=300_000, start_ms=200_000)
    assert list(platform.accepted.values()) == ["pünktlich", "\n", "weiter"]


@given(st.lists(st.tuples(st.text(), st.booleans()), max_size=8))
def test_posted_text_has_line_breaks_only_at_sentence_ends(fields):
    async def generate_commits():
        for text, final in fields:
            yield Commit(text=text, final=final)

    async def collect_texts():
        return [caption.text async for caption in sink.generate_captions(generate_commits())]

    sink = object.__new__(http_sinks.ZoomSink)  # Creating an HTTP client for each example would be slow.
    sink._spec = CaptionOutput(kind="zoom", lang="de", url="")
    texts = asyncio.run(collect_texts())
    assert all(len(text.splitlines()) == 1 for text in texts)
    assert "".join(texts).count("\n") <= sum(final for _, final in fields)


@pytest.mark.parametrize("password", [SECRET, ""])
async def test_obs_receives_screens_that_fit_its_buffer(log, obs, password, caplog):
    obs.password = password
    async with run_output(log, "obs", obs.url, password=password, characters_per_s=100):
        await log.append_commit("Über <script> -->\nund weitere Wörter für zwei Zeilen")
        await wait_for_condition(lambda: obs.captions and obs.captions[-1].endswith("Zeilen"))
        await log.append_commit(clear=True)
    assert obs.captions[-2:] == ["Über <script> --> und weitere\nWörter für zwei Zeilen", ""]
    assert obs.digest not in caplog.text and "Zeilen" not in caplog.text


async def test_obs_is_retried_until_it_streams_and_after_a_restart(log, obs, monkeypatch):
    monkeypatch.setattr(obs_sink.ObsSink, "caption_ttl_s", 60)
    obs.streaming = False
    async with run_output(log, "obs", obs.url, password=SECRET) as errors:
        await log.append_commit("eins")
        await wait_for_condition(lambda: "OBS is not streaming" in errors)
        obs.streaming = True
        await wait_for_condition(lambda: obs.captions)
        await obs.connections[0].close()
        await log.append_commit(" zwei")
        await wait_for_condition(lambda: obs.captions[-1].endswith("zwei"))
        await log.append_commit(clear=True)
    assert obs.captions[0] == "eins" and len(obs.connections) == 2 and errors[-1] == ""


async def test_wrong_obs_password_is_reported_before_first_caption(log, obs):
    async with run_output(log, "obs", obs.url, password=SECRET + "!") as errors:
        assert errors == ["OBS rejected the password"]


async def test_websocket_redirect_is_not_followed(log, obs):
    obs.redirect = True
    async with run_output(log, "obs", obs.url) as errors:
        assert errors == ["cannot reach OBS: InvalidStatus"] and obs.handshake_count == 1


@pytest.mark.parametrize(
    ("kind", "fields", "error_type", "message"),
    [
        ("zoom", {"hosts": []}, ForbiddenError, "not an allowed host"),
        ("obs", {"hosts": []}, ForbiddenError, "not an allowed host"),
        ("zoom", {"url": f"ws://127.0.0.1/{SECRET}"}, UsageError, "must be https or http"),
        ("youtube", {"url": f"http://127.0.0.1:{SECRET}/"}, UsageError, "not valid"),
        ("youtube", {"columns": 20}, UsageError, "lays captions out itself"),
        ("obs", {"lang": "zh"}, UsageError, "cannot show Chinese"),
        ("obs", {"rows": 3}, UsageError, "at most 2 rows"),
    ],
)
async def test_invalid_spec_is_rejected_before_any_request(log, platform, obs, kind, fields, error_type, message):
    fields = {"kind": kind, "lang": "de", "url": (obs if kind == "obs" else platform).url, **fields}
    context = OutputContext(log.bus, "talk", AccessRestrictions(fields.pop("hosts", None)))
    with pytest.raises(error_type, match=message) as error:
        await delivery.deliver_captions(context, CaptionOutput(**fields))
    assert SECRET not in "".join(traceback.format_exception(error.value))
    assert not platform.attempts and not obs.handshake_count


async def test_session_outputs_fail_independently_and_traces_omit_secrets(platform, obs, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("test"))
    outputs = {
        "meeting": {"kind": "zoom", "lang": "de", "url": platform.url},
        "studio": {"kind": "obs", "lang": "de", "url": obs.url, "password": SECRET + "!"},
    }
    async with run_server(allow_hosts=["127.0.0.1"]) as http:
        (await http.post("/v1/sessions", json={"id": "talk", "outputs": outputs})).raise_for_status()
        async with connect_audio_socket(http, "talk") as audio:
            await audio.send(synthesize_speech("good morning everyone. <2000>"))
            await wait_for_condition(lambda: "".join(platform.accepted.values()) == "GOOD MORNING EVERYONE.\n")
            status = ""
            while "OBS rejected the password" not in status:
                status = (await http.get("/v1/sessions/talk")).text
    spans_json = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert '"publisher"' in spans_json and SECRET not in spans_json + status
