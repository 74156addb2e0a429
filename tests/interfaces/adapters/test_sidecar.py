"""The sidecar protocol, tested with WhisperLiveKit's client."""

import asyncio
import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.asyncio.client import connect

from livesub.gateway.adapters import sidecar as adapter
from tests.support.examples import run_example
from tests.support.server import run_server
from tests.support.sidecar_client import (
    get_sidecar_url,
    import_whisperlivekit_client,
    send_init,
    send_request,
    send_update,
    translate_via_sidecar,
)

SPEECH = "We planted beans along the south wall. They grew very fast!"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:whisperlivekit.translation_alignatt")


class SidecarDriver:
    """Drives the client as WhisperLiveKit's audio processor does, and records the text that it would display."""

    def __init__(self, server, target):
        self.client_module = import_whisperlivekit_client()
        engine = self.client_module.AlignAttRemoteEngine(
            url=get_sidecar_url(server), source_language="en", preset=None, latency="low"
        )
        self.client, self.lines, self.display_history, self.clock_s = engine.new_session(target), [], [""], 0

    async def send_words(self, text, timed=True):
        for word in text.split():
            self.clock_s += 0.3
            times = (self.clock_s - 0.3, self.clock_s) if timed else (None, None)
            tail = self.client_module.HypothesisTail(text="provisional text", end=self.clock_s + 3)
            self.client.insert_tokens([self.client_module.ASRToken(*times, " " + word), tail])
            self.record_display(*await asyncio.to_thread(self.client.process))

    def record_display(self, line, buffer):
        self.lines += [line.text] if line and line.text else []
        self.display_history.append(" ".join([*self.lines, buffer.text]).strip())
        assert self.display_history[-1].startswith(self.display_history[-2])

    async def close_socket(self):
        if self.client._ws:
            await asyncio.to_thread(self.client._ws.close)


@contextlib.asynccontextmanager
async def run_driver(target="de"):
    async with run_server() as http:
        driver = SidecarDriver(http.server, target)
        try:
            yield driver
        finally:
            await driver.close_socket()


async def test_text_grows_incrementally_with_and_without_timestamps():
    async with run_driver() as driver:
        await driver.send_words(SPEECH)
        await driver.send_words(SPEECH, timed=False)
    assert driver.lines == ["WE PLANTED BEANS ALONG THE SOUTH WALL.", "THEY GREW VERY FAST!"] * 2
    assert len(set(driver.display_history)) > 10


async def test_client_determines_utterance_boundaries():
    async with run_driver() as driver:
        await driver.send_words("Ask Dr. Reed about 3.5 litres.")
    assert driver.lines == ["ASK DR.", "REED ABOUT 3.5", "LITRES."]


async def test_silence_neither_drops_nor_repeats_text():
    async with run_driver() as driver:
        await driver.send_words("we planted beans along the")
        assert driver.display_history[-1]
        driver.record_display(*driver.client.validate_buffer_and_reset())
        await driver.send_words("They grew very fast!")
    assert " ".join(driver.lines) == "WE PLANTED BEANS ALONG THE THEY GREW VERY FAST!"


async def test_client_reconnects_during_utterance(monkeypatch):
    monkeypatch.setattr(import_whisperlivekit_client(), "_RECONNECT_BACKOFF_SECONDS", [0])
    async with run_driver() as driver:
        await driver.send_words("We planted beans along")
        await driver.close_socket()
        await driver.send_words("the south wall. They grew very fast!")
    assert " ".join(driver.lines) == SPEECH.upper()


async def test_utterance_is_finalized_at_max_length(monkeypatch):
    monkeypatch.setattr(adapter, "MAX_UTTERANCE_WORDS", 4)
    async with run_driver() as driver:
        await driver.send_words("one two three four five six.")
    assert driver.lines == ["ONE TWO THREE FOUR", "FIVE SIX."]


async def test_unknown_language_is_reported_to_client(caplog):
    async with run_driver("Elvish") as driver:
        await driver.send_words("Hello.")
    assert "unsupported_direction" in caplog.text
    assert "unknown language 'Elvish'" in caplog.text


async def test_partial_reply_keeps_displayed_text_after_reconnect():
    async with run_server() as http, connect(get_sidecar_url(http.server)) as socket:
        await send_init(socket, accepted_target_prefix="Anders")
        words = [[word, None, None] for word in ("one", "two", "three", "four.")]
        assert (await send_update(socket, words[:3]))["committed_text"] == "Anders"
        assert (await send_update(socket, words, is_final=True))["committed_text"] == "ONE TWO THREE FOUR."


async def test_abandoned_utterance_does_not_leak_into_next():
    async with run_server() as http, connect(get_sidecar_url(http.server)) as socket:
        await send_init(socket)
        await send_update(socket, [["one", 0, 1], ["two", 1, 2]])
        assert (await send_update(socket, [["three.", 2, 3]], True, utterance_id=1))["committed_text"] == "THREE."


async def test_invalid_message_returns_error_and_does_not_affect_other_sessions():
    def encode_update(words):
        return json.dumps({"type": "update", "seq": 1, "utterance_id": 0, "words": words})

    invalid_frames = [
        "{",
        b"\0",
        " " * (2 << 20),
        encode_update([[1]]),
        encode_update([["a", 0, 1e300]]),
        encode_update([["a", 0, 0]] * 5001),
    ]
    async with run_server() as http:
        other_session = asyncio.create_task(translate_via_sidecar(http.server, SPEECH))
        for frame in invalid_frames:
            async with connect(get_sidecar_url(http.server)) as socket:
                await send_init(socket)
                await socket.send(frame)
                assert json.loads(await socket.recv())["code"] == "invalid_message"
        async with connect(get_sidecar_url(http.server)) as socket:
            reply = await send_request(socket, type="init", protocol_version=2, target_lang="de")
            assert reply["message"].startswith("protocol_version")
        assert await other_session == SPEECH.upper()


TIMESTAMPS = st.none() | st.floats(-1e4, 1e12)
WORDS = st.tuples(st.sampled_from(["so", "Dr.", "end.", "", " ", "two words", "x" * 450]), TIMESTAMPS, TIMESTAMPS)


@settings(max_examples=10)
@given(st.lists(st.lists(st.lists(WORDS, max_size=4), min_size=1, max_size=4), max_size=4))
def test_replies_are_append_only_and_complete_for_any_words(utterances):
    async def check_replies():
        async with run_server() as http, connect(get_sidecar_url(http.server)) as socket:
            await send_init(socket)
            for utterance_id, batches in enumerate(utterances):
                source_words, displayed = [], ""
                for batch in batches:
                    source_words += batch
                    reply = await send_update(socket, source_words, utterance_id=utterance_id)
                    assert reply["committed_text"] == displayed + reply["committed_delta"]
                    displayed = reply["committed_text"]
                displayed += (await send_update(socket, source_words, True, utterance_id))["committed_delta"]
                assert displayed.replace(" ", "") == "".join(text for text, *_ in source_words).replace(" ", "").upper()

    asyncio.run(check_replies())


@pytest.mark.slow
async def test_example_prints_translation():
    async with run_server() as http:
        assert await run_example("sidecar.py", http.server.http_address, SPEECH) == SPEECH.upper() + "\n"
