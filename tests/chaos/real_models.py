"""Kills each service once while Whisper and t5-small translate the demo clip."""

import difflib
import re
from pathlib import Path
from signal import SIGKILL
from typing import Any

from livesub.app.service_container import ServiceContainer
from livesub.client import Plan
from livesub.config.settings import Settings
from livesub.messages.audio import BYTES_PER_MS
from tests.chaos.faults import find_active_replica
from tests.chaos.nats_cluster import run_nats_cluster
from tests.chaos.replicas import run_replicas
from tests.chaos.workload import InvariantError, open_workload
from tests.support.audio_files import decode_audio_file

DEMO_DIRECTORY = Path(__file__).resolve().parents[2] / "demo"
MODELS = {"asr_model": "openai/whisper-base", "mt_model": "google-t5/t5-small", "device": "cpu", "threads": 1}
MIN_SIMILARITY = 0.93


def create_real_container(**settings: Any) -> ServiceContainer:
    return ServiceContainer(Settings.load(to="de", **MODELS, **settings))


async def run_with_real_models(directory: Path) -> None:
    pcm, recovery_times = decode_audio_file(DEMO_DIRECTORY / "clip.opus").tobytes(), []
    clip_ms = len(pcm) // BYTES_PER_MS
    async with (
        run_nats_cluster(directory, 1) as cluster,
        run_replicas(directory, 2, create_real_container, **cluster.settings) as replicas,
        open_workload(cluster) as workload,
    ):
        await workload.start_sessions([Plan(id="news", to=["en", "de"])], replicas, pcm)
        await workload.wait_for_new_text()
        baseline_s = await workload.wait_for_new_text()
        for service, group in replicas.items():
            find_active_replica(group).send_signal(SIGKILL)
            recovery_times.append(f"{service} {await workload.wait_for_new_text():.1f}")
        cycle_count = (workload.sender.now_ms + 1000) // clip_ms + 1
        logs = await workload.finish_sessions(cycle_count * clip_ms)
    transcript = _split_words("".join(commit.text for commit in logs["news", "en"]))
    reference = _split_words((DEMO_DIRECTORY / "script.txt").read_text()) * cycle_count
    similarity = difflib.SequenceMatcher(None, transcript, reference, autojunk=False).ratio()
    english_count, german_count = (sum(commit.final for commit in logs["news", lang]) for lang in ("en", "de"))
    print(
        f"Real models, seconds until new text after SIGKILL ({baseline_s:.1f} with none): {', '.join(recovery_times)}."
    )
    print(
        f"  {len(transcript)} words for {len(reference)} in the reference, {similarity:.1%} similar; "
        f"{english_count} sentences, {german_count} in German."
    )
    if similarity < MIN_SIMILARITY or english_count != german_count:
        raise InvariantError("the transcript differs from the reference, or a sentence has no translation")


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
