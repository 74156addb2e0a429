"""The public interface through third-party tools, and the programs in examples/."""

import json
import re
import shutil
from pathlib import Path

import nats
import pytest

from livesub.app.server import Server
from livesub.bus.subjects import RETENTION
from livesub.client import Client, Plan, TimedWords, Word
from livesub.errors import LivesubError
from tests.support import native_client
from tests.support.audio_files import encode_wav
from tests.support.examples import run_command, run_example
from tests.support.scripted import create_scripted_container, synthesize_speech
from tests.support.server import wait_until

ROOT = Path(__file__).resolve().parents[2]
TALK = "We open a new library in the spring. It has a garden on the roof."


def require_programs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}: run `make tools`")


@pytest.fixture
async def server(nats_server):
    async with Server(create_scripted_container(nats=nats_server)) as server:
        yield server


@pytest.fixture
def wav_path(tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(encode_wav(synthesize_speech(TALK)).getvalue())
    return path


@pytest.fixture
async def jetstream(nats_server):
    async with await nats.connect(nats_server) as connection:
        yield connection.jetstream()


def parse_replies(output):
    """Parse grpcurl's output, which is a sequence of indented JSON objects."""
    return [json.loads(text) for text in re.findall(r"^\{.*?^\}", output, re.MULTILINE | re.DOTALL)]


def encode_word(text, start_ms=0, **fields):
    return TimedWords(words=[Word(text=text, start_ms=start_ms, end_ms=start_ms + 300)], **fields).SerializeToString()


@pytest.mark.parametrize("translate", native_client.NATIVE_INTERFACES)
async def test_native_interface_returns_translation(server, translate):
    assert await translate(server, synthesize_speech(TALK)) == TALK.upper()


@pytest.mark.parametrize("example", ["python_client.py", "raw_grpc.py"])
@pytest.mark.slow
async def test_python_example(server, wav_path, example):
    assert await run_example(example, server.grpc_address, wav_path) == TALK.upper() + "\n"


@require_programs("grpcurl", "ffmpeg")
@pytest.mark.slow
async def test_grpcurl_example(server, wav_path):
    _, *replies = parse_replies(await run_example("grpcurl.sh", server.grpc_address, wav_path))
    assert "".join(reply["commit"].get("text", "") for reply in replies) == TALK.upper()


@require_programs("curl")
@pytest.mark.slow
async def test_curl_example(server, wav_path):
    output = await run_example("curl_sse.sh", server.http_address, wav_path)
    assert native_client.join_event_text(output) == TALK.upper()
    assert " ".join(output.split()).endswith(TALK.upper())


@require_programs("node")
@pytest.mark.skipif(not (ROOT / "examples/node/node_modules").is_dir(), reason="run `make tools`")
@pytest.mark.slow
async def test_node_example(server, nats_server):
    talk = TALK + " Café Zoë is open."
    output = await run_example("node/words.mjs", server.http_address, nats_server, talk)
    assert output == talk.upper() + "\n"


@require_programs("grpcurl")
@pytest.mark.slow
async def test_grpcurl_lists_and_calls_services_by_reflection(server, jetstream):
    async def call_method(method, expected_status=0, **fields):
        options = ["-plaintext", "-d", json.dumps(fields)]
        return await run_command("grpcurl", *options, server.grpc_address, method, expected_status=expected_status)

    services = [f"livesub.v1.{name}" for name in ("Gateway", "Publisher", "Sessions")]
    assert {*services, "grpc.health.v1.Health"} <= set(
        (await run_command("grpcurl", "-plaintext", server.grpc_address, "list")).split()
    )
    for service in ("", *services):
        assert json.loads(await call_method("grpc.health.v1.Health/Check", service=service)) == {"status": "SERVING"}

    created = json.loads(await call_method("livesub.v1.Sessions/Create", id="talk", to=["German"], timed_words=True))
    assert (created["state"], list(created["languages"])) == ("running", ["de"])
    await jetstream.publish("livesub.talk.words", encode_word(TALK, last=True))
    commits = parse_replies(await call_method("livesub.v1.Publisher/Subscribe", session_id="talk", lang="de"))
    assert "".join(commit.get("text", "") for commit in commits) == TALK.upper()
    assert commits[-1]["last"]
    error_output = await call_method(
        "livesub.v1.Publisher/Subscribe", expected_status=64 + 5, session_id="other", lang="de"
    )
    assert "there is no session other" in error_output


async def test_words_are_deduplicated_by_message_id(server, jetstream):
    async with Client(server.grpc_address) as client:
        for session_id in ("one", "two"):
            await client.create(Plan(id=session_id, timed_words=True))
            for number, text in [(0, "Good"), (0, "Good"), (1, "morning."), (0, "Good")]:
                headers = {"Nats-Msg-Id": f"{session_id}.{number}"}
                await jetstream.publish(f"livesub.{session_id}.words", encode_word(text, 300 * number), headers=headers)
            await jetstream.publish(f"livesub.{session_id}.words", TimedWords(last=True).SerializeToString())
            assert "".join([commit.text async for commit in client.subscribe(session_id, "de")]) == "GOOD MORNING."
    assert (await jetstream.stream_info("LIVESUB_WORDS")).config.duplicate_window == 120


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b'{"words": "not protobuf"}', "TimedWords"),
        (encode_word("x" * 201, 300), "over the limit of 200"),
        (TimedWords(words=[Word(text="x", start_ms=9, end_ms=8)]).SerializeToString(), "ends before it starts"),
    ],
    ids=["not protobuf", "long word", "backward word"],
)
async def test_malformed_message_fails_only_its_session(server, jetstream, message, reason):
    async with Client(server.grpc_address) as client:
        for session_id in ("bad", "good"):
            await client.create(Plan(id=session_id, timed_words=True))
            await jetstream.publish(f"livesub.{session_id}.words", encode_word("Good", ends_sentence=True))
        with pytest.raises(LivesubError, match=reason):
            async for commit in client.subscribe("bad", "de"):
                if commit.final:
                    await jetstream.publish("livesub.bad.words", message)
        await jetstream.publish("livesub.good.words", encode_word("morning.", 300, last=True))
        assert "".join([commit.text async for commit in client.subscribe("good", "de")]) == "GOOD MORNING."

        async def get_error():
            return (await client.get("bad")).error

        assert reason in await wait_until(get_error)
        assert (await client.get("bad")).state == "failed"
        assert (await client.transcript("bad", "de")).strip() == "GOOD"


def test_interface_doc_lists_every_log():
    page = (ROOT / "docs/interface.md").read_text()
    assert set(re.findall(r"^\| `livesub\.<session>\.(\w+)", page, re.MULTILINE)) == set(RETENTION)
