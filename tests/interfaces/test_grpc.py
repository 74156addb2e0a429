import asyncio
import urllib.request

import grpc
import pytest

from livesub.app.server import Server
from livesub.errors import LivesubError
from livesub.v1.api_pb2 import SubscribeRequest, TranslateRequest
from livesub.v1.api_pb2_grpc import GatewayStub, PublisherStub
from livesub.v1.messages_pb2 import Session, TimedWords, Word
from tests.support.scripted import create_scripted_container, join_text_by_language, synthesize_speech

TALK = "We open a new library in the spring. It has a garden on the roof."


@pytest.fixture
async def server(nats_url):
    async with Server(create_scripted_container(nats=nats_url)) as server:
        yield server


@pytest.fixture
async def channel(server):
    async with grpc.aio.insecure_channel(server.grpc_address) as channel:
        yield channel


async def translate_stream(channel, session, *inputs):
    replies = GatewayStub(channel).Translate([TranslateRequest(session=session), *inputs])
    return [reply.commit async for reply in replies if reply.HasField("commit")]


async def read_commits(channel, session_id, lang="de", from_seq=0):
    request = SubscribeRequest(session_id=session_id, lang=lang, from_seq=from_seq)
    return [commit async for commit in PublisherStub(channel).Subscribe(request)]


def split_unaligned(pcm):
    return [TranslateRequest(pcm=pcm[start : start + 4001]) for start in range(0, len(pcm), 4001)]


async def test_audio_is_translated_and_subscriber_resumes_from_any_seq(channel):
    commits = await translate_stream(
        channel, Session(id="talk", target_langs=["German"]), *split_unaligned(synthesize_speech(TALK))
    )
    assert join_text_by_language(commits) == {"de": TALK.upper()}
    assert commits[-1].last
    assert await read_commits(channel, "talk") == commits
    assert await read_commits(channel, "talk", "DE", from_seq=3) == commits[2:]
    assert await read_commits(channel, "talk", from_seq=999) == []


async def test_timed_words_are_translated_incrementally(channel):
    call = GatewayStub(channel).Translate()
    await call.write(TranslateRequest(session=Session(timed_words=True, live=True)))
    assert (await call.read()).session.id
    words = [Word(text=text, start_ms=n * 100, end_ms=n * 100 + 90) for n, text in enumerate(["Good", "day."])]
    await call.write(TranslateRequest(words=TimedWords(words=words)))
    assert (await call.read()).commit.text == "GOOD DAY."
    await call.done_writing()
    assert (await call.read()).commit.last


async def test_last_words_are_committed_after_client_disconnects(channel):
    call = GatewayStub(channel).Translate()
    await call.write(TranslateRequest(session=Session(id="dropped")))
    await call.read()
    subscriber = asyncio.create_task(read_commits(channel, "dropped"))
    await call.write(TranslateRequest(pcm=synthesize_speech("We open a new library in the")))
    await call.read()
    call.cancel()
    commits = await subscriber
    assert join_text_by_language(commits) == {"de": "WE OPEN A NEW LIBRARY IN THE."}
    assert not commits[-1].error
    assert join_text_by_language(
        await translate_stream(channel, Session(), *split_unaligned(synthesize_speech(TALK)))
    ) == {"de": TALK.upper()}


@pytest.mark.parametrize(
    ("session", "inputs", "expected_detail"),
    [
        (Session(target_langs=["Klingonese"]), [], "unknown language"),
        (Session(id="a.>"), [], "not a valid name"),
        (Session(policy="best"), [], "is not alignatt"),
        (Session(chunk_ms=1), [], "chunk_ms"),
        (Session(), [TranslateRequest(words=TimedWords())], "accepts audio"),
        (Session(timed_words=True), [TranslateRequest(words=TimedWords(words=[Word(text="x" * 999)]))], "limit"),
        (None, [], "must be a Session"),
    ],
)
async def test_invalid_request_is_rejected_with_reason(channel, session, inputs, expected_detail):
    with pytest.raises(grpc.aio.AioRpcError) as error:
        await translate_stream(channel, session, *inputs)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert expected_detail in error.value.details()


async def test_duplicate_session_is_rejected_and_unknown_one_is_not_found(channel):
    commits = await translate_stream(channel, Session(id="talk"), *split_unaligned(synthesize_speech(TALK)))
    with pytest.raises(grpc.aio.AioRpcError, match="already exists"):
        await translate_stream(channel, Session(id="talk"))
    assert await read_commits(channel, "talk") == commits
    for session_id, lang in [("other", "de"), ("talk", "fr")]:
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await read_commits(channel, session_id, lang)


async def test_healthz_responds_and_port_in_use_is_reported(server):
    with await asyncio.to_thread(urllib.request.urlopen, f"http://{server.http_address}/healthz") as response:
        assert response.status == 200
    with pytest.raises(LivesubError, match="cannot listen on"):
        await Server(create_scripted_container(grpc_port=server.grpc_address.split(":")[1])).__aenter__()
