"""Metrics, structured logs, and failures that stop the process."""

import asyncio
import json
import os
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from livesub.app.server import run_services
from livesub.app.service_container import ServiceContainer
from livesub.bus.nats.bus import NatsBus
from livesub.bus.nats.leases import LeaseTable
from livesub.config.settings import Settings
from livesub.errors import LivesubError
from tests.support.processes import run_livesub
from tests.support.scripted import ScriptedDraftGenerator, create_scripted_container, synthesize_speech
from tests.support.server import connect_audio_socket, run_server


async def scrape_metrics(http):
    text = (await http.get("/metrics")).raise_for_status().text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return defaultdict(float, {(sample.name, *sample.labels.values()): sample.value for sample in samples}), text


async def test_metrics_track_session_without_its_id_or_text(nats_url):
    async with run_server(nats=nats_url) as http:
        before, _ = await scrape_metrics(http)
        (await http.post("/v1/sessions", json={"id": "board-meeting"})).raise_for_status()
        during, _ = await scrape_metrics(http)
        async with connect_audio_socket(http, "board-meeting") as socket:
            await socket.send(pcm := synthesize_speech("One two three four five six seven. <1000> Eight nine."))
        events = await http.get(
            "/v1/sessions/board-meeting/languages/de/events?from_seq=1"
        )  # Returns when the session ends.
        assert "NINE" in events.text
        after, text = await scrape_metrics(http)

    def get_increase(*key):
        return after[key] - before[key]

    assert during["livesub_sessions",] == before["livesub_sessions",] + 1
    for stage in ("asr", "policy"):
        assert get_increase("livesub_audio_seconds_total", stage) == pytest.approx(len(pcm) / 32_000, abs=0.01)
        assert get_increase("livesub_lag_seconds_count", stage) >= len(pcm) // (32 * 850)
        assert get_increase("livesub_queue_depth_count", stage) > 0
        assert after["livesub_real_time_factor", stage] > 0
    for stage in ("asr", "aligner", "mt-engine", "policy"):
        assert get_increase("livesub_work_seconds_sum", stage) > 0
    assert get_increase("livesub_draft_stops_total", "sentence end") == 2
    assert sum(get_increase(*key) for key in after if key[0] == "livesub_draft_stops_total") > 2
    assert "board" not in text
    assert "seven" not in text.lower()


@pytest.mark.slow
def test_json_logs_have_one_trace_id_per_chunk_and_no_text(tmp_path):
    (talk := tmp_path / "talk.srt").write_text("1\n00:00:00,000 --> 00:00:03,000\nThe vault is open.\n")
    env = os.environ | {"LIVESUB_LOG_FORMAT": "json", "LIVESUB_LOG_LEVEL": "debug"}
    result = run_livesub("translate", talk, "--to", "en", env=env)
    assert result.stdout.strip() == "The vault is open."
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    trace_ids = [line["trace_id"] for line in lines if line["message"].startswith("policy took")]
    assert len(set(trace_ids)) == len(trace_ids) > 1
    assert all({"time", "level", "service", "message"} <= line.keys() for line in lines)
    assert "vault" not in result.stderr


async def test_container_fails_when_engine_process_dies():
    container = ServiceContainer(Settings())
    container.draft_generators.loaded_models.append(draft_generator := ScriptedDraftGenerator())
    failure = asyncio.create_task(container.wait_for_failure())
    assert not (await asyncio.wait([failure], timeout=0.3))[0]
    draft_generator.failure_reason = "its process has ended"
    with pytest.raises(LivesubError, match="process has ended"):
        await failure


@pytest.mark.parametrize(
    ("service", "target", "method"),
    [
        ("policy", LeaseTable, "renew_after_interval"),
        ("mt-engine", NatsBus, "list_served_names"),
        ("gateway", NatsBus, "list_session_ids"),
    ],
)
async def test_service_stops_when_its_background_task_fails(service, target, method, nats_server, monkeypatch, caplog):
    def raise_error(*_):
        raise RuntimeError("injected failure")

    container = create_scripted_container(nats=nats_server)
    monkeypatch.setattr("livesub.app.server.ServiceContainer", lambda _: container)
    monkeypatch.setattr(target, method, raise_error)
    with pytest.raises(RuntimeError, match="injected failure"):
        await run_services(container.settings, [service])
    assert "background task" in caplog.text and "failed with RuntimeError" in caplog.text
