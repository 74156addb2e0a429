"""OpenAI's endpoints, through the `openai` package."""

import asyncio
import contextlib
import io
import time

import openai
import pysubs2
import pytest
import webvtt
from websockets.asyncio.client import connect

from livesub.gateway.sessions import session_controller
from tests.support.audio_files import encode_wav
from tests.support.examples import run_example
from tests.support.openai_client import (
    append_audio,
    create_openai_client,
    join_deltas,
    translate_via_openai_file,
    translate_via_openai_realtime,
)
from tests.support.scripted import ScriptedDraftGenerator, create_scripted_container, synthesize_speech
from tests.support.server import run_server, wait_until

SPEECH = "Rain is coming soon. <1280> Bring the washing in."
SOURCE = "Rain is coming soon. Bring the washing in."
GERMAN = SOURCE.upper()

# The package marks audio.translations as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def pcm():
    """Leading silence keeps the scripted recogniser's sample points away from edges that resampling distorts."""
    return bytes(200) + synthesize_speech(SPEECH)


@contextlib.asynccontextmanager
async def run_server_with_client(container=None, **settings):
    async with run_server(container, **settings) as http, create_openai_client(http.server) as api:
        yield http, api


def upload_audio(api, pcm, **fields):
    return api.audio.translations.create(file=("a.wav", encode_wav(pcm)), model="whisper-1", **fields)


async def list_sessions(http):
    return (await http.get("/v1/sessions")).json()


async def test_upload_returns_each_format_and_deletes_its_session(pcm):
    async with run_server_with_client() as (http, api):
        assert (await upload_audio(api, pcm)).text == GERMAN
        text, srt, vtt, verbose = [
            await upload_audio(api, pcm, response_format=name, prompt="ignored", temperature=0.2)
            for name in ("text", "srt", "vtt", "verbose_json")
        ]
        assert not await list_sessions(http)
    assert text == "RAIN IS COMING SOON.\nBRING THE WASHING IN.\n"
    assert " ".join(cue.plaintext for cue in pysubs2.SSAFile.from_string(srt)).split() == GERMAN.split()
    assert " ".join(cue.text for cue in webvtt.from_buffer(io.StringIO(vtt))).split() == GERMAN.split()
    type(verbose).model_validate(verbose.to_dict())
    assert (verbose.language, verbose.text) == ("german", GERMAN)
    assert verbose.duration == pytest.approx(len(pcm) / 32000, abs=0.01)
    first, second = verbose.segments
    assert first.text + second.text == GERMAN
    assert first.start < first.end <= second.start < second.end <= verbose.duration + 0.1


async def test_target_language_defaults_to_server_setting_then_english(pcm):
    async def get_response_language(api, **fields):
        return (await upload_audio(api, pcm, response_format="verbose_json", **fields)).language

    async with run_server_with_client(to="fr,de") as (_, api):
        assert await get_response_language(api) == "french"
        assert await get_response_language(api, extra_body={"target_language": "de-DE"}) == "german"
        assert await get_response_language(api, extra_query={"target_language": "Italian"}) == "italian"
    async with run_server_with_client(to="") as (_, api):
        assert await get_response_language(api) == "english"
        assert (await upload_audio(api, pcm)).text == SOURCE
        assert (await upload_audio(api, pcm, extra_body={"source_language": "fr"})).text == SOURCE.upper()


async def test_invalid_upload_returns_openai_error(pcm):
    async with run_server_with_client(max_upload_mib=1) as (http, api):
        for fields, expected_message in [
            ({"response_format": "ttml"}, "response_format must be"),
            ({"extra_body": {"target_language": "Elvish"}}, "unknown language"),
            ({"extra_body": {"source_language": "fi"}}, "Finnish|fi"),
        ]:
            with pytest.raises(openai.BadRequestError, match=expected_message) as raised:
                await upload_audio(api, pcm, **fields)
            assert raised.value.type == "invalid_request_error"
        for content in (b"", b"no audio here" * 20):
            with pytest.raises(openai.BadRequestError, match="cannot"):
                await api.audio.translations.create(file=("a.wav", content), model="m")
        with pytest.raises(openai.APIStatusError, match="limit of 1 MiB") as raised:
            await upload_audio(api, bytes(1 << 20))
        assert raised.value.status_code == 413

        async def generate_oversized_body():
            yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
            for _ in range(24):
                yield bytes(1 << 16)

        form_headers = {"content-type": "multipart/form-data; boundary=b"}
        for request, status in [
            ({"json": {}}, 400),
            ({"content": b"broken", "headers": form_headers}, 400),
            ({"content": generate_oversized_body(), "headers": form_headers}, 413),
        ]:
            reply = await http.post("/v1/audio/translations", **request)
            assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")
        assert await translate_via_openai_file(http.server, pcm) == GERMAN


async def test_upload_disconnect_cancels_translation_and_releases_capacity(pcm, monkeypatch):
    monkeypatch.setattr(session_controller, "END_TIMEOUT_S", 0.1)
    draft_requested, unblocked = asyncio.Event(), asyncio.Event()

    class BlockingDraftGenerator(ScriptedDraftGenerator):
        async def generate_drafts(self, request):
            draft_requested.set()
            await unblocked.wait()
            async for draft in super().generate_drafts(request):
                yield draft

    container = create_scripted_container(draft_generator=BlockingDraftGenerator(), max_sessions=1)
    async with run_server_with_client(container) as (http, api):
        pending_upload = asyncio.create_task(upload_audio(api, pcm))
        await draft_requested.wait()
        with pytest.raises(openai.InternalServerError, match="limit of 1 uploads"):
            await upload_audio(api, pcm)
        pending_upload.cancel()
        await asyncio.wait([pending_upload])

        async def has_no_sessions():
            return not await list_sessions(http)

        await wait_until(has_no_sessions)
        unblocked.set()
        assert (await upload_audio(api.with_options(max_retries=3), pcm)).text == GERMAN


async def test_realtime_sends_deltas_before_and_after_close(pcm):
    async with (
        run_server_with_client(to="fr") as (_, api),
        api.realtime.translations.connect(model="any") as connection,
    ):
        audio = {"output": {"language": "German"}, "input": {"transcription": {"model": "any"}}}
        await connection.session.update(session={"audio": audio})
        await append_audio(connection, pcm)
        events = []
        while not join_deltas(events):
            events.append(await connection.recv())
        await connection.session.close()
        events += [event async for event in connection]
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.session.audio.output.language for event in events[:2]] == ["fr", "de"]
    assert (events[0].type, events[-1].type) == ("session.created", "session.closed")
    assert (join_deltas(events), join_deltas(events, "input")) == (GERMAN, SOURCE)


async def test_invalid_event_returns_error_and_session_continues(pcm):
    async with run_server_with_client() as (_, api), api.realtime.translations.connect(model="any") as connection:
        await append_audio(connection, pcm)
        await connection.session.input_audio_buffer.append(audio="not base64!", event_id="mine")
        await connection.session.input_audio_buffer.append(audio="A" * (2 << 20))
        await connection.session.update(session={"audio": {"output": {"language": "Elvish"}}})
        await connection.session.update(session={"audio": {"output": {"language": "fr"}}})
        await connection.send({"type": "response.create"})
        await connection.session.close()
        events = [event async for event in connection]
    errors = [event.error for event in events if event.type == "error"]
    expected_messages = ["base64", "limit of 1 MiB", "unknown language", "before sending audio", "response.create"]
    assert all(expected in error.message for expected, error in zip(expected_messages, errors, strict=True))
    assert errors[0].event_id == "mine"
    assert join_deltas(events) == GERMAN


async def test_failing_clients_do_not_affect_other_sessions(pcm):
    async with run_server_with_client() as (http, api):
        other_session = asyncio.create_task(translate_via_openai_realtime(http.server, pcm))
        async with connect(f"ws://{http.server.http_address}/v1/realtime/translations") as socket:
            await socket.recv()
            for frame in (b"\0\0", "{", "[" * 5000, "null"):
                await socket.send(frame)
                assert "invalid_request_error" in await socket.recv()
        unsupported_connection = api.realtime.translations.connect(model="any", extra_query={"source_language": "fi"})
        async with unsupported_connection as connection:
            await append_audio(connection, bytes(320))
            assert [(await connection.recv()).type for _ in range(2)] == ["session.created", "error"]
        async with api.realtime.translations.connect(model="any") as connection:
            await append_audio(connection, pcm)
        assert await other_session == GERMAN


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai_file.py", "openai_realtime.py"])
async def test_example_prints_translation(name, pcm, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encode_wav(pcm).read())
    async with run_server(to="fr") as http:
        assert await run_example(name, http.server.http_address, path) == GERMAN + "\n"


async def test_language_is_detected_unless_the_request_names_it():
    generator, pcm = ScriptedDraftGenerator(), bytes(200) + synthesize_speech("<it> Piove forte da questa mattina.")
    async with run_server_with_client(create_scripted_container(draft_generator=generator)) as (_, api):
        assert (await upload_audio(api, pcm)).text == "PIOVE FORTE DA QUESTA MATTINA."
        assert {request.pair.source_lang for request in generator.requests} == {"it"}
        assert (await upload_audio(api, pcm, extra_body={"language": "fr"})).text == ""
        async with api.realtime.translations.connect(model="any") as connection:
            assert (await connection.recv()).session.expires_at > time.time()
