import asyncio
import contextlib
import itertools
import signal
import subprocess
import sys

import grpc
import pytest
from grpc.aio._call import StreamStreamCall
from hypothesis import given, settings
from hypothesis import strategies as st

from livesub.app.server import Server
from livesub.client import Client, Output, Plan, Session, TimedWords, Word
from livesub.errors import (
    ForbiddenError,
    LivesubError,
    NotFoundError,
    StateError,
    TooLargeError,
    UnavailableError,
    UsageError,
)
from livesub.v1.api_pb2 import DESCRIPTOR, Status
from livesub.v1.api_pb2_grpc import (
    PublisherServicer,
    SessionsServicer,
    add_PublisherServicer_to_server,
    add_SessionsServicer_to_server,
)
from livesub.v1.messages_pb2 import Commit
from tests.support.credentials import create_self_signed_certificate
from tests.support.processes import ServiceProcess, find_free_port
from tests.support.scripted import create_scripted_container, join_text_by_language, synthesize_speech

TALK = "We open a new library in the spring. It has a garden on the roof."


@pytest.fixture
async def client(tmp_path):
    async with Server(create_scripted_container(output_dir=tmp_path)) as server, Client(server.grpc_address) as client:
        yield client


async def collect_commits(commits):
    return [commit async for commit in commits]


def build_sentence(number):
    word = Word(text=f"Sentence number{number}.", start_ms=1000 * number, end_ms=1000 * number + 900)
    return TimedWords(words=[word], ends_sentence=True)


class WordQueue:
    """An async iterable of timed words that the test adds one sentence at a time."""

    def __init__(self):
        self._queue, self._count = asyncio.Queue(), 0

    async def __aiter__(self):
        while words := await self._queue.get():
            yield words

    def add_sentence(self):
        self._queue.put_nowait(build_sentence(self._count))
        self._count += 1

    def end_input(self):
        self._queue.put_nowait(None)


async def read_sentence(commits):
    sentence_commits = [await anext(commits)]
    while not sentence_commits[-1].final:
        sentence_commits.append(await anext(commits))
    return sentence_commits


@contextlib.asynccontextmanager
async def run_grpc_server(add_servicer, servicer, credentials=None):
    add_servicer(servicer, server := grpc.aio.server())
    port = (
        server.add_secure_port("127.0.0.1:0", credentials) if credentials else server.add_insecure_port("127.0.0.1:0")
    )
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(0)


@pytest.mark.slow
def test_import_loads_no_heavy_dependency():
    code = "import sys; from livesub import Client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "livesub.client" in loaded
    assert not loaded & {"torch", "transformers", "numpy", "fastapi", "av", "nats", "pydantic"}


async def test_sender_and_subscriber_receive_same_commits(client):
    commits = await collect_commits(
        client.translate(synthesize_speech(TALK), Session(id="talk", target_langs=["de", "fr"]))
    )
    assert join_text_by_language(commits) == {"de": TALK.upper(), "fr": TALK.upper()}
    german = [commit for commit in commits if commit.lang == "de"]
    assert await collect_commits(client.subscribe("talk", "German")) == german
    assert await collect_commits(client.subscribe("talk", "de", from_seq=3)) == german[2:]
    assert await collect_commits(client.subscribe("talk", "de", from_seq=999)) == []
    assert " ".join((await client.transcript("talk", "de")).split()) == TALK.upper()
    assert (await client.transcript("talk", "de", "vtt")).startswith("WEBVTT")


async def test_audio_may_exceed_grpc_message_limit(client):
    pcm = bytes(4 * 2**20 + 2) + synthesize_speech(TALK)
    assert join_text_by_language(await collect_commits(client.translate(pcm))) == {"de": TALK.upper()}


async def test_input_error_is_raised_after_preceding_audio_is_translated(client):
    def generate_audio():
        yield synthesize_speech("Good morning.")
        raise OSError("unplugged")

    commits = []
    with pytest.raises(OSError, match="unplugged"):
        async for commit in client.translate(generate_audio()):
            commits.append(commit)
    assert join_text_by_language(commits) == {"de": "GOOD MORNING."}


@pytest.mark.parametrize("successful_write_count", [0, 1])
async def test_send_task_failure_is_logged_and_raised(client, successful_write_count, monkeypatch, caplog):
    write_request, write_counts = StreamStreamCall.write, itertools.count()

    async def write_or_fail(call, request):
        if next(write_counts) == successful_write_count:
            raise KeyError
        await write_request(call, request)

    monkeypatch.setattr(StreamStreamCall, "write", write_or_fail)
    async with asyncio.timeout(60):
        with pytest.raises(KeyError):
            await collect_commits(client.translate(synthesize_speech(TALK)))
    assert "send_requests failed with KeyError" in caplog.text


async def test_closing_stream_early_ends_session(client):
    (word_queue := WordQueue()).add_sentence()
    async with contextlib.aclosing(client.translate_words(word_queue, Session(id="talk"))) as commits:
        await read_sentence(commits)
    assert join_text_by_language(await collect_commits(client.subscribe("talk", "de"))) == {"de": "SENTENCE NUMBER0."}


async def test_session_can_be_ended_while_client_sends(client):
    endless_words, commits = map(build_sentence, itertools.count()), []
    async for commit in client.translate_words(endless_words, Session(id="talk")):
        if not commits:
            await client.end("talk")
        commits.append(commit)
    assert commits == await collect_commits(client.subscribe("talk", "de"))


async def test_client_wraps_every_sessions_method(client, monkeypatch):
    called, call = set(), client._call_method
    monkeypatch.setattr(client, "_call_method", lambda method, request: called.add(method) or call(method, request))
    for name in "ba":
        assert (await client.create(Plan(id=name, timed_words=True))).state == "running"
    assert [status.id for status in await client.sessions()] == ["a", "b"]
    assert set((await client.add_language("a", "French")).languages) == {"de", "fr"}
    assert set((await client.remove_language("a", "fr")).languages) == {"de"}
    assert (await client.mute("a", "de")).languages["de"].muted
    assert not (await client.unmute("a", "de")).languages["de"].muted
    await client.clear("a", "de")
    assert (await client.set_glossary("a", "en,de\nroof,Dach\n")).glossary_entries == 1
    assert (await client.set_blocklist("a", "garden\nshed")).blocklist_entries == 2
    for text in ("", " \n", "# no words\n"):
        with pytest.raises(UsageError, match="no entries"):
            await client.set_blocklist("a", text)
    assert (await client.remove_glossary("a")).glossary_entries == 0
    assert (await client.get("a")).blocklist_entries == 2
    assert (await client.remove_blocklist("a")).blocklist_entries == 0
    output = Output(kind="file", lang="de", path="a.srt")
    assert (await client.set_output("a", "record", output)).outputs["record"].kind == "file"
    assert not (await client.set_output("a", "record", None)).outputs
    await client.end("a")
    assert (await collect_commits(client.subscribe("a", "de")))[-1].last
    await client.delete("a")
    with pytest.raises(NotFoundError, match="no session a"):
        await client.get("a")
    assert called == set(DESCRIPTOR.services_by_name["Sessions"].methods_by_name)


async def test_grpc_errors_map_to_livesub_errors(client):
    await client.create(Plan(id="existing"))
    with pytest.raises(StateError, match="already exists"):
        await collect_commits(client.translate(synthesize_speech(TALK), Session(id="existing")))
    with pytest.raises(NotFoundError, match="not translated into fr"):
        await collect_commits(client.subscribe("existing", "fr"))
    with pytest.raises(UsageError, match="ends before it starts"):
        backward = TimedWords(words=[Word(text="x", start_ms=9, end_ms=8)])
        await collect_commits(client.translate_words(itertools.repeat(backward)))
    with pytest.raises(TooLargeError):
        await client.set_glossary("existing", "x" * 5 * 2**20)
    async with Client(f"127.0.0.1:{find_free_port()}") as unreachable_client:
        with pytest.raises(UnavailableError, match="refused"):
            await unreachable_client.get("talk")
        with pytest.raises(UnavailableError, match="refused"):
            await collect_commits(unreachable_client.subscribe("talk", "de", retry_s=0.3))


async def test_token_is_sent_over_tls_only_to_trusted_server(tmp_path):
    class TokenCheckingServicer(SessionsServicer):
        async def Get(self, request, context):
            if dict(context.invocation_metadata()).get("authorization") != "Bearer secret":
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
            return Status(id=request.session_id)

    paths = create_self_signed_certificate(tmp_path, "server")
    key, certificate = paths.key.read_bytes(), paths.cert.read_bytes()
    credentials = grpc.ssl_server_credentials([(key, certificate)])
    async with run_grpc_server(add_SessionsServicer_to_server, TokenCheckingServicer(), credentials) as address:
        async with Client(address, token="secret", root_certificates=certificate) as client:
            assert (await client.get("talk")).id == "talk"
        async with Client(address, token="other", root_certificates=certificate) as client:
            with pytest.raises(ForbiddenError, match="wrong token"):
                await client.get("talk")
        async with Client(address, token="secret", tls=True) as client:
            with pytest.raises(UnavailableError, match=r"(?i)certificate"):
                await client.get("talk")
    with pytest.raises(UsageError, match="line break"):
        Client(token="secret\n")


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["UNAVAILABLE", "RESOURCE_EXHAUSTED"])), max_size=3))
@pytest.mark.slow
def test_aborted_subscription_yields_each_commit_once_then_raises_error(aborts):
    log = [*(Commit(seq=seq, text="x") for seq in range(5, 12)), Commit(seq=12, last=True, error="model failure")]

    class AbortingPublisher(PublisherServicer):
        async def Subscribe(self, request, context):
            count, code = aborts.pop() if aborts else (None, None)
            for commit in [commit for commit in log if commit.seq >= request.from_seq][:count]:
                yield commit
            if code:
                await context.abort(grpc.StatusCode[code], "aborted")

    async def run_subscription():
        commits = []
        async with (
            run_grpc_server(add_PublisherServicer_to_server, AbortingPublisher()) as address,
            Client(address) as client,
        ):
            with pytest.raises(LivesubError, match="model failure"):
                async for commit in client.subscribe("talk", "de"):
                    commits.append(commit)
        assert commits == log

    asyncio.run(run_subscription())


@pytest.mark.slow
async def test_subscription_survives_frozen_stopped_and_restarted_servers(nats_server, tmp_path):
    def create_publisher(port):
        return Server(create_scripted_container(nats=nats_server, grpc_port=port), ["publisher"])

    ports, word_queue = [find_free_port(), find_free_port()], WordQueue()
    arguments = ["service", "publisher", "--nats", nats_server, "--port", 0, "--grpc-port", ports[0]]
    async with contextlib.AsyncExitStack() as stack:
        first = stack.enter_context(ServiceProcess(tmp_path / "log", arguments))
        stack.callback(first.process.kill)
        gateway = await stack.enter_async_context(Server(create_scripted_container(nats=nats_server)))
        sender = await stack.enter_async_context(Client(gateway.grpc_address))
        await asyncio.to_thread(first.wait_until_ready)
        word_queue.add_sentence()
        sent = sender.translate_words(word_queue, Session(id="talk"))
        expected = await read_sentence(sent)
        subscriber = await stack.enter_async_context(Client(*(f"127.0.0.1:{port}" for port in ports)))
        commits = subscriber.subscribe("talk", "de")
        received = await read_sentence(commits)

        async with create_publisher(ports[1]), asyncio.timeout(30):
            first.process.send_signal(signal.SIGSTOP)
            word_queue.add_sentence()
            received += await read_sentence(commits)
        word_queue.add_sentence()
        word_queue.end_input()
        remaining_task = asyncio.create_task(collect_commits(commits))
        expected += await collect_commits(sent)
        assert not remaining_task.done()
        async with create_publisher(ports[1]):
            received += await remaining_task
    assert received == expected
    assert join_text_by_language(received) == {"de": "SENTENCE NUMBER0. SENTENCE NUMBER1. SENTENCE NUMBER2."}


@pytest.mark.slow
async def test_server_allows_keepalive_pings_of_idle_subscription(client):
    await client.create(Plan(id="quiet"))
    commits = asyncio.create_task(collect_commits(client.subscribe("quiet", "de", retry_s=0)))
    await asyncio.sleep(6)  # By default, gRPC closes the connection at the fourth ping.
    await client.end("quiet")
    assert (await commits)[-1].last
