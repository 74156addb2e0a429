"""The source transcript, which every session keeps."""

import json

import pytest

from tests.support.scripted import create_scripted_container, synthesize_speech
from tests.support.server import connect_audio_socket, get_transcript_text, run_server, wait_until

TOKEN = "operate-0123456789abcdef"


async def test_it_is_masked_has_word_times_and_ignores_a_muted_language(nats_url):
    async with run_server(create_scripted_container(nats=nats_url)) as http:
        await http.post("/v1/sessions", json={"id": "talk", "to": "de", "blocklist": "darn"})
        await http.post("/v1/sessions/talk/languages/de/mute")
        async with connect_audio_socket(http, "talk") as socket:
            await socket.send(synthesize_speech("<640> The darn door. <3000> It is shut."))
        await http.get("/v1/sessions/talk/languages/source/events")
        assert await get_transcript_text(http, "talk") == ""
        for name in ("source", "en"):
            assert await get_transcript_text(http, "talk", name) == "The **** door. It is shut."
        lines = (await http.get("/v1/sessions/talk/languages/source/transcript?format=jsonl")).text.splitlines()
        words = [word for line in lines for word in json.loads(line).get("words", [])]
        assert [word["text"].strip() for word in words] == ["The", "****", "door.", "It", "is", "shut."]
        expected_starts = [640, 960, 1280, 4600, 4920, 5240]
        assert [word["start_ms"] for word in words] == pytest.approx(expected_starts, abs=100)
        await http.delete("/v1/sessions/talk")
        await http.post("/v1/sessions", json={"id": "talk", "to": "de"})
        assert await get_transcript_text(http, "talk", "source") == ""


async def test_a_watch_token_reads_it_only_as_a_target_language():
    async with run_server(create_scripted_container(operate_token=TOKEN)) as http:
        operator, path = {"Authorization": f"Bearer {TOKEN}"}, "/v1/sessions/talk/languages"
        created = await http.post("/v1/sessions", json={"id": "talk", "to": "de"}, headers=operator)
        viewer = {"Authorization": f"Bearer {created.json()['watch_token']}"}
        for name in ("source", "Source", "en", "English", "Verbatim"):
            assert (await http.get(f"{path}/{name}/transcript", headers=viewer)).status_code == 403
            assert (await http.get(f"{path}/{name}/transcript", headers=operator)).status_code == 200
        assert (await http.put(f"{path}/source", headers=operator)).is_success
        assert (await http.get(f"{path}/source/transcript", headers=viewer)).status_code == 200


async def test_the_target_source_has_no_earlier_speech_and_does_not_affect_the_transcript(nats_url):
    async with run_server(create_scripted_container(nats=nats_url)) as http:
        path = "/v1/sessions/talk/languages/source"
        await http.post("/v1/sessions", json={"id": "talk", "to": "de"})

        async def say_sentence(text):
            async def has_text():
                return text in await get_transcript_text(http, "talk", "verbatim")

            await socket.send(synthesize_speech(f"{text} <4000>"))
            await wait_until(has_text)

        async def has_joined():
            return (await http.get("/v1/sessions/talk")).json()["languages"]["source"]["seq"]

        async with connect_audio_socket(http, "talk") as socket:
            await say_sentence("Off the record.")
            await http.put(path)
            await wait_until(has_joined)
            await say_sentence("On the air.")
            await wait_until(lambda: get_transcript_text(http, "talk", "source"))
            await http.delete(path)
            await say_sentence("Off again.")
        await http.get(f"{path}/events")
        assert await get_transcript_text(http, "talk", "source") == "On the air."
