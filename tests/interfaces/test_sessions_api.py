"""The sessions API over HTTP and gRPC, and sessions declared in the TOML file."""

import asyncio
import json

import grpc
import pytest

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.v1 import api_pb2
from livesub.v1.api_pb2_grpc import PublisherStub, SessionsStub
from tests.support import audio_files
from tests.support.scripted import (
    ScriptedDraftGenerator,
    ScriptedRecogniser,
    create_scripted_container,
    synthesize_speech,
)
from tests.support.server import connect_audio_socket, get_transcript_text, run_server, wait_until

SESSION_PATH, GERMAN_PATH = "/v1/sessions/talk", "/v1/sessions/talk/languages/de"


def synthesize_wav(text):
    return audio_files.encode_wav(synthesize_speech(text)).getvalue()


async def send_speech(http, socket, text):
    """Send `text`, padded to complete chunks. Wait until it is transcribed, and briefly for its translation."""
    start_ms, pcm = (await http.get(SESSION_PATH)).json()["audio_ms"], synthesize_speech(text)
    await socket.send(pcm := pcm + bytes(-len(pcm) % (32 * 850)))

    async def is_transcribed():
        return (await http.get(SESSION_PATH)).json()["audio_ms"] >= start_ms + len(pcm) // 32

    await wait_until(is_transcribed)
    await asyncio.sleep(0.3)


async def apply_change(request):
    (await request).raise_for_status()
    await asyncio.sleep(0.3)


@pytest.fixture
async def http(nats_url):
    async with run_server(nats=nats_url) as http:
        assert (await http.post("/v1/sessions", json={"id": "talk", "to": "German"})).status_code == 201
        yield http


async def test_session_is_created_fed_listed_ended_and_deleted(http):
    async with connect_audio_socket(http, "talk") as socket:
        await send_speech(http, socket, "One two three. <1000> Four five")
        (status,) = (await http.get("/v1/sessions")).json()
        assert (status["id"], status["state"], status["from"]) == ("talk", "running", "en")
        assert status["languages"]["de"]["lag_ms"] > 0
        assert (await http.post(SESSION_PATH + "/end")).json()["state"] == "ended"
        await socket.wait_closed()
    assert await get_transcript_text(http, "talk") == "ONE TWO THREE. FOUR FIVE."
    assert (await http.post(GERMAN_PATH + "/mute")).status_code == 409
    assert (await http.post("/v1/sessions", json={"id": "talk"})).status_code == 409
    assert (await http.delete(SESSION_PATH)).status_code == 204
    assert (await http.get(GERMAN_PATH + "/transcript")).status_code == 404
    assert (await http.post("/v1/sessions", json={"id": "talk"})).status_code == 201
    assert await get_transcript_text(http, "talk") == ""


@pytest.mark.slow
async def test_languages_are_added_and_removed_while_running(http):
    async with connect_audio_socket(http, "talk") as socket:
        await send_speech(http, socket, "One. <2000>")
        await apply_change(http.put(SESSION_PATH + "/languages/French"))
        await send_speech(http, socket, "Two. <2000>")
        await apply_change(http.delete(GERMAN_PATH))
        await send_speech(http, socket, "Three. <2000>")
        assert (await http.delete(SESSION_PATH + "/languages/fr")).status_code == 409
        await apply_change(http.put(GERMAN_PATH))
        await send_speech(http, socket, "Four. <2000>")
        await apply_change(http.delete(SESSION_PATH + "/languages/fr"))
        await send_speech(http, socket, "Five.")
    await http.post(SESSION_PATH + "/end")
    assert await get_transcript_text(http, "talk") == "ONE. TWO. FOUR. FIVE."
    assert await get_transcript_text(http, "talk", "fr") == "TWO. THREE. FOUR."
    assert '"last":true' in (await http.get(SESSION_PATH + "/languages/fr/events")).text.replace(" ", "")


@pytest.mark.slow
async def test_speech_while_muted_is_not_committed(http):
    async with connect_audio_socket(http, "talk") as socket:
        await send_speech(http, socket, "One. <2000>")
        await apply_change(http.post(GERMAN_PATH + "/clear"))
        await apply_change(http.post(GERMAN_PATH + "/mute"))
        await send_speech(http, socket, "Secret. <2000> Hidden")
        await apply_change(http.post(GERMAN_PATH + "/unmute"))
        await send_speech(http, socket, "still. <2000> Two.")
    await http.post(SESSION_PATH + "/end")
    assert await get_transcript_text(http, "talk") == "ONE. TWO."
    assert (await http.get(GERMAN_PATH + "/events")).text.count('"clear"') == 2


@pytest.mark.slow
async def test_glossary_and_blocklist_are_replaced_while_running():
    received_terms, draft_generator = [], ScriptedDraftGenerator()

    class TermRecordingRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            received_terms.append(list(utterance.terms))
            return await super().transcribe_utterance(utterance)

    async with run_server(create_scripted_container(TermRecordingRecogniser(), draft_generator)) as http:
        await http.post("/v1/sessions", json={"id": "talk", "to": "de,en", "chunk_ms": 170})
        async with connect_audio_socket(http, "talk") as socket:
            await send_speech(http, socket, "Darn it. <2000>")
            await apply_change(http.put(SESSION_PATH + "/blocklist", content="darn it\n"))
            await apply_change(http.put(SESSION_PATH + "/glossary", content="\ufeffen;de\r\nkite;Drachen\r\n"))
            await send_speech(http, socket, "Oh darn it the kite fell down.")
        await http.post(SESSION_PATH + "/end")
        assert await get_transcript_text(http, "talk") == "DARN IT. OH **** ** THE KITE FELL DOWN."
        assert await get_transcript_text(http, "talk", "en") == "Darn it. Oh **** ** the kite fell down."
    assert (received_terms[0], received_terms[-1]) == ([], ["kite"])
    assert draft_generator.requests[-1].terms == {"kite": "Drachen"}


async def test_uploaded_file_is_translated(http):
    assert (await http.put(SESSION_PATH + "/media", content=b"not media")).status_code == 400
    assert (await http.put(SESSION_PATH + "/media", content=synthesize_wav("Hello there."))).status_code == 202
    await http.get(GERMAN_PATH + "/events")
    assert await get_transcript_text(http, "talk") == "HELLO THERE."
    assert (await http.put(SESSION_PATH + "/media", content=synthesize_wav("Again."))).status_code == 409


@pytest.mark.parametrize(
    ("plan", "status", "expected_detail"),
    [
        ({"to": "Klingonish"}, 400, "unknown language"),
        ({"id": "a.*"}, 400, "id"),
        ({"colour": 1}, 400, "colour"),
        ({"policy": "guess"}, 400, "policy"),
        ({"from": "fi"}, 400, "Finnish"),
        ({"feed": __file__}, 403, "network"),
        ({"feed": "http://127.0.0.1:1/KEY"}, 403, "--allow-hosts"),
        ({"outputs": {"a": {"kind": "file", "lang": "de", "path": "a.srt"}}}, 403, "--output-dir"),
        ({"outputs": {"a": {"kind": "zoom", "lang": "de", "url": "http://127.0.0.1:1/KEY"}}}, 403, "allowed"),
        ({"outputs": {"a": {"kind": "zoom", "lang": "it", "url": "KEY"}}}, 400, "into it"),
        ({"outputs": {"a": {"kind": "zoom", "url": "KEY"}}}, 400, "lang"),
    ],
)
async def test_invalid_plan_is_rejected_with_reason(plan, status, expected_detail):
    async with run_server() as http:
        response = await http.post("/v1/sessions", json=plan)
        assert (response.status_code, expected_detail in response.json()["detail"]) == (status, True), response.text
        assert "KEY" not in response.text
        assert (await http.get("/v1/sessions")).json() == []


async def test_failed_output_does_not_block_others(tmp_path):
    async with run_server(output_dir=tmp_path) as http:
        invalid_output = {"kind": "file", "lang": "de", "path": "invalid.doc"}
        await apply_change(http.post("/v1/sessions", json={"id": "talk", "outputs": {"invalid": invalid_output}}))
        await apply_change(http.put(SESSION_PATH + "/outputs/valid", json=invalid_output | {"path": "valid.srt"}))
        assert (
            await http.put(SESSION_PATH + "/outputs/out", json=invalid_output | {"path": "../out.srt"})
        ).status_code == 403
        await apply_change(http.put(SESSION_PATH + "/media", content=synthesize_wav("Hello there.")))
        await http.get(GERMAN_PATH + "/events")
        outputs = (await http.get(SESSION_PATH)).json()["outputs"]
        assert (bool(outputs["invalid"]["trouble"]), outputs["valid"]["trouble"]) == (True, "")
        await wait_until(lambda: asyncio.to_thread(lambda: "THERE." in (tmp_path / "valid.srt").read_text()))
        assert list((await http.delete(SESSION_PATH + "/outputs/invalid")).json()["outputs"]) == ["valid"]


async def test_drafts_endpoint_streams_verdicts():
    async with run_server() as http:
        await http.post("/v1/sessions", json={"id": "talk", "trace": True})
        drafts_task = asyncio.create_task(http.get(SESSION_PATH + "/drafts"))
        await asyncio.sleep(0.3)
        await http.put(SESSION_PATH + "/media", content=synthesize_wav("One two three four five six."))
        first = json.loads((await drafts_task).text.partition("data:")[2].splitlines()[0])
    assert first["tokens"][0] == {"text": " ONE", "source_word": "One", "committed": True}


async def test_session_is_declared_in_config_file(tmp_path):
    (tmp_path / "talk.wav").write_bytes(synthesize_wav("Hello darn world."))
    (tmp_path / "blocked.txt").write_text("darn")
    (config := tmp_path / "livesub.toml").write_text(f"""
        [[sessions]]
        id = "talk"
        feed = "{tmp_path}/talk.wav"
        to = "de, fr"
        blocklist = "{tmp_path}/blocked.txt"
        outputs.file = {{ kind = "file", lang = "fr", path = "{tmp_path}/talk.vtt" }}
    """)
    async with run_server(config=config) as http:
        await wait_until(
            lambda: asyncio.to_thread(lambda: any("WORLD" in path.read_text() for path in tmp_path.glob("*.vtt")))
        )
        await http.get(GERMAN_PATH + "/events")
        assert await get_transcript_text(http, "talk") == "HELLO **** WORLD."
    config.write_text('[[sessions]]\nid = "a"\nfeed = "x"\nspeed = 1')
    with pytest.raises(UsageError, match=r"sessions\.0\.speed"):
        Settings.load(config)


async def test_grpc_sessions_service_runs_same_commands(tmp_path):
    async with run_server(output_dir=tmp_path) as http, grpc.aio.insecure_channel(http.server.grpc_address) as channel:
        sessions, french = SessionsStub(channel), api_pb2.Target(session_id="talk", lang="fr")
        assert (await sessions.Create(api_pb2.Plan(id="talk", to=["de"]))).state == "running"
        await sessions.AddLanguage(french)
        assert (await sessions.Mute(french)).languages["fr"].muted
        assert not (await sessions.Unmute(french)).languages["fr"].muted
        await sessions.SetBlocklist(api_pb2.Text(session_id="talk", text="darn"))
        output = api_pb2.Output(kind="file", lang="fr", path="talk.srt")
        named_output = api_pb2.NamedOutput(session_id="talk", name="file", output=output)
        assert (await sessions.SetOutput(named_output)).outputs["file"].kind == "file"
        await asyncio.sleep(0.3)
        await http.put(SESSION_PATH + "/media", content=synthesize_wav("Hello darn world."))
        await http.get(GERMAN_PATH + "/events")
        assert (await sessions.End(french)).state == "ended"
        chunks = PublisherStub(channel).Transcript(api_pb2.TranscriptRequest(session_id="talk", lang="fr"))
        assert [chunk.text async for chunk in chunks] == ["HELLO **** WORLD.\n"]
        await sessions.Delete(french)
        assert not (await sessions.List(api_pb2.Target())).sessions
        with pytest.raises(grpc.aio.AioRpcError) as error:
            await sessions.Get(french)
        assert error.value.code() == grpc.StatusCode.NOT_FOUND


async def test_openapi_schemas_match_protobuf_fields():
    async with run_server() as http:
        schemas = (await http.get("/openapi.json")).json()["components"]["schemas"]
    for message in (api_pb2.Plan, api_pb2.Status):
        assert set(schemas[message.__name__]["properties"]) == set(message.DESCRIPTOR.fields_by_name)
    outputs = {name for kind in ("Hls", "File", "Caption") for name in schemas[kind + "Output"]["properties"]}
    assert outputs == set(api_pb2.Output.DESCRIPTOR.fields_by_name)
