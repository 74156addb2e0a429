"""What status, /healthz and the metrics show when something fails, and how a session recovers."""

import asyncio
import contextlib
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from livesub import Livesub
from livesub.app.server import Server
from livesub.bus import subjects
from livesub.gateway.sessions import session_monitor
from livesub.models.model_loader import ModelLoader
from livesub.runtime import health
from tests.support.audio_files import encode_wav
from tests.support.scripted import (
    ScriptedDraftGenerator,
    ScriptedRecogniser,
    create_scripted_container,
    join_text_by_language,
    synthesize_speech,
)
from tests.support.server import (
    connect_audio_socket,
    connect_sender,
    get_status,
    get_transcript_text,
    run_server,
    wait_until,
)

TALK = "We open a new library in the spring. It has a garden on the roof. Come and see it."
PCM = synthesize_speech(TALK)
MONITORING_DIRECTORY = Path(__file__).resolve().parents[2] / "monitoring"

parametrize_roles = pytest.mark.parametrize("role", ["recogniser", "draft_generator"])


def create_model(role, before_call):
    class Recogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            await before_call()
            return await super().transcribe_utterance(utterance)

    class DraftGenerator(ScriptedDraftGenerator):
        async def generate_drafts(self, request):
            await before_call()
            async for draft in super().generate_drafts(request):
                yield draft

    return Recogniser() if role == "recogniser" else DraftGenerator()


async def wait_for_trouble(http, expected):
    async def has_trouble():
        trouble = (await get_status(http))["trouble"]
        return expected in trouble if expected else not trouble

    await wait_until(has_trouble)


@parametrize_roles
@pytest.mark.parametrize("failing_calls", [{1}, {2}, {4}, {1, 3, 5}, {3, 4}, {4, 5, 6, 7}])
async def test_model_errors_cost_at_most_gaps(role, failing_calls):
    async def count_call():
        calls.append(None)
        if len(calls) in failing_calls:
            raise ValueError

    calls = []
    async with Livesub(create_scripted_container(**{role: create_model(role, count_call)})) as livesub:
        commits = [commit async for commit in livesub.translate(encode_wav(PCM))]
    text, gaps = join_text_by_language(commits)["de"], [commit for commit in commits if commit.gap]
    assert text.endswith("COME AND SEE IT.")
    assert text == TALK.upper() or {gap.gap_reason for gap in gaps} == {"error"}
    assert len(gaps) <= sum(call + 1 in failing_calls for call in failing_calls)


@pytest.mark.slow
@parametrize_roles
async def test_hung_model_is_reported_and_replaced(role, nats_url, monkeypatch):
    async def load_model(*_):
        async def hang_once():
            if len(models) == 1:
                await asyncio.Event().wait()

        models.append(model := create_model(role, hang_once))
        return model

    module = SimpleNamespace(select_model=lambda *_: [ScriptedRecogniser], load_model=load_model)
    monkeypatch.setattr("livesub.models.model_loader.import_lazily", lambda _: module)
    monkeypatch.setattr(health, "MIN_STALL_S", 0.3)
    container, models = create_scripted_container(nats=nats_url, model_timeout_s=3), []
    setattr(container, f"{role}s", ModelLoader("scripted", container.settings))
    async with run_server(container) as http:
        await http.post("/v1/sessions", json={"id": "talk", "live": True})
        async with connect_audio_socket(http, "talk") as socket:
            await socket.send(PCM)
            await wait_for_trouble(http, "makes no progress")
            response = await http.get("/healthz")
            assert (response.status_code, "does not respond" in response.text) == (503, True)
            assert (await http.get("/readyz")).is_success
        await http.get("/v1/sessions/talk/languages/de/events")
        assert await get_transcript_text(http, "talk") == TALK.upper()
        assert (len(models), (await http.get("/healthz")).json()) == (2, {"status": "ok"})


@pytest.mark.slow
async def test_stopped_service_is_reported_until_it_returns(nats_server):
    async def has_metric(value):
        return f'livesub_problems{{component="recognition"}} {value}' in (await http.get("/metrics")).text

    async with run_server(services=["gateway", "aligner", "mt-engine", "policy"], nats=nats_server) as http:
        async with Server(create_scripted_container(nats=nats_server), ["asr"]):
            await http.post("/v1/sessions", json={"id": "talk"})
            assert (await http.get("/healthz")).is_success
        await wait_for_trouble(http, "asr service")
        response = await http.get("/healthz")
        assert (response.status_code, "no asr service is running" in response.text) == (503, True)
        await wait_until(lambda: has_metric(1))
        async with Server(create_scripted_container(nats=nats_server), ["asr"]):
            await wait_for_trouble(http, "")
            assert (await http.get("/healthz")).is_success


@pytest.mark.slow
async def test_silent_live_sender_ends_its_sentence_and_can_continue(monkeypatch):
    async def has_text():
        return await get_transcript_text(http, "talk") == "WE WERE ABOUT TO."

    monkeypatch.setattr(session_monitor, "SENDER_TIMEOUT_S", 0.6)
    first_part = synthesize_speech("We were about to")
    async with run_server() as http:
        await http.post("/v1/sessions", json={"id": "talk", "live": True})
        async with connect_sender(http) as socket:
            await socket.send(first_part)
            await wait_for_trouble(http, "no audio is coming from the sender")
            await wait_until(has_text)
            assert (await http.get("/healthz")).json()["status"] == "degraded"
            async with connect_sender(http) as second_socket:
                assert json.loads(await second_socket.recv()) == {"received_bytes": len(first_part)}
                await second_socket.send(synthesize_speech("Here we are."))
        await http.get("/v1/sessions/talk/languages/de/events")
        assert await get_transcript_text(http, "talk") == "WE WERE ABOUT TO. HERE WE ARE."


async def test_blocked_words_are_not_on_the_commit_subject(nats_url):
    async with run_server(nats=nats_url) as http:
        await http.post(
            "/v1/sessions", json={"id": "talk", "to": "de,en", "blocklist": "new library\ngarden", "chunk_ms": 320}
        )
        await http.put("/v1/sessions/talk/media", content=encode_wav(PCM).read())
        for lang in ("de", "en"):
            await http.get(f"/v1/sessions/talk/languages/{lang}/events")
            async with contextlib.aclosing(http.server._bus.read_log(subjects.get_commit_log("talk", lang))) as batches:
                stored = b"".join(entry.message.SerializeToString() for entry in await anext(batches)).lower()
            assert b"open" in stored
            assert not re.search(rb"new|library|garden", stored)


async def test_alerts_and_dashboard_use_existing_metrics():
    groups = yaml.safe_load((MONITORING_DIRECTORY / "alerts.yaml").read_text())["groups"]
    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    queries = [
        item["expr"] for item in (*groups[0]["rules"], *(target for panel in panels for target in panel["targets"]))
    ]
    async with run_server() as http:
        metrics = (await http.get("/metrics")).text
    for name in set(re.findall(r"livesub_\w+", " ".join(queries))):
        assert f"# TYPE {name.removesuffix('_bucket')} " in metrics
    alerts = " ".join(rule["expr"] for rule in groups[0]["rules"])
    assert all(component in alerts for component in health.Component)
