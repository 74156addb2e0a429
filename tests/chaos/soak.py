"""Processes hours of 44.1 kHz media at full speed, and checks memory growth and timestamp drift."""

import asyncio
import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import av
import httpx2
import numpy as np
import psutil

from livesub.app.service_container import ServiceContainer
from livesub.asr.recogniser import Hypothesis, Utterance
from livesub.messages.audio import SAMPLE_RATE, Samples
from livesub.models.vad import FRAME_MS, VoiceActivity
from livesub.runtime.tasks import wait_for_first
from tests.chaos import script
from tests.chaos.nats_cluster import run_nats_cluster
from tests.chaos.outputs import wait_until_file_matches
from tests.chaos.replicas import run_replicas
from tests.chaos.subscribers import Subscriber
from tests.chaos.workload import InvariantError
from tests.support import scripted

MEDIA_SAMPLE_RATE = 44_100
GAIN = 32  # Separates the words' amplitudes enough to survive resampling.
WORD_AUDIO_MS = 256
CHUNK_MS = 5000
WARM_UP_FRACTION = 1 / 8
MAX_MEMORY_GROWTH, MAX_DRIFT_MS = 0.05, 40


def _restore_amplitudes(samples: Samples) -> Samples:
    """Set each complete frame to its median, which restores the amplitude from `synthesize_speech`."""
    frames = samples[: len(samples) // 512 * 512].reshape(-1, 512)
    return np.repeat(np.rint(np.median(frames[:, ::16], axis=1) * 32768 / GAIN) / 32768, 512)


class ResampledAudioRecogniser(scripted.ScriptedRecogniser):
    async def transcribe_utterance(self, utterance: Utterance) -> Hypothesis:
        self.utterance_durations_ms.clear()
        return await super().transcribe_utterance(
            dataclasses.replace(utterance, samples=_restore_amplitudes(utterance.samples))
        )


class ThresholdVoiceDetector(scripted.ScriptedVoiceDetector):
    def __call__(self, samples: Samples) -> list[VoiceActivity]:
        return super().__call__(np.where(samples * 32768 > GAIN / 2, samples, 0))


class NonRecordingDraftGenerator(scripted.ScriptedDraftGenerator):
    def translate_words(self, request: Any) -> Any:
        self.requests.clear()
        return super().translate_words(request)


def create_soak_container(**settings: Any) -> ServiceContainer:
    container = scripted.create_scripted_container(ResampledAudioRecogniser(), NonRecordingDraftGenerator(), **settings)
    container.detector_factory = ThresholdVoiceDetector
    return container


def _write_media(path: Path, cycle_count: int) -> None:
    """Write FLAC in Matroska, whose timestamps are rounded to the millisecond."""
    amplitudes = np.frombuffer(script.PCM, "<i2") * GAIN
    samples = amplitudes[
        np.arange(len(amplitudes) * MEDIA_SAMPLE_RATE // SAMPLE_RATE) * SAMPLE_RATE // MEDIA_SAMPLE_RATE
    ]
    with av.open(path, "w") as file:
        stream = file.add_stream(
            "flac", MEDIA_SAMPLE_RATE, {"compression_level": "0", "frame_size": "16384"}, layout="mono"
        )
        for index in range(cycle_count):
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
            frame.sample_rate, frame.pts = MEDIA_SAMPLE_RATE, index * len(samples)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


async def run_soak(directory: Path, hours: float) -> None:
    cycle_count = math.ceil(hours * 3_600_000 / script.CYCLE_MS)
    end_ms, media, started_at = cycle_count * script.CYCLE_MS, directory / "soak.mka", time.monotonic()
    await asyncio.to_thread(_write_media, media, cycle_count)
    async with (
        run_nats_cluster(directory, 1) as cluster,
        run_replicas(directory, 1, create_soak_container, output_dir=directory, **cluster.settings) as replicas,
        httpx2.AsyncClient(base_url=f"http://{replicas['gateway'][0].http}", timeout=60, trust_env=False) as http,
    ):
        outputs = {"record": {"kind": "file", "lang": "de", "path": "soak.srt"}}
        plan = {"id": "soak", "to": ["de"], "chunk_ms": CHUNK_MS, "outputs": outputs}
        (await http.post("/v1/sessions", json=plan)).raise_for_status()
        (await http.put("/v1/sessions/soak/media", content=media.read_bytes())).raise_for_status()
        subscriber = Subscriber("soak", "de", "gRPC", replicas["publisher"])
        processes = {service: psutil.Process(group[0].process.pid) for service, group in replicas.items()}
        rss_by_service: dict[str, list[int]] = {service: [] for service in processes}

        async def sample_memory() -> None:
            while True:
                await asyncio.sleep(0.5)
                if subscriber.latest_audio_ms >= WARM_UP_FRACTION * end_ms:
                    for service, process in processes.items():
                        rss_by_service[service].append(process.memory_info().rss)

        await wait_for_first(subscriber.collect_commits(), sample_memory())
        text = "".join(commit.text for commit in subscriber.commits).split()
        await wait_until_file_matches(directory / "soak.srt", subscriber.commits)
    media.unlink()
    if mismatch := script.find_mismatch(subscriber.commits, end_ms, live=False):
        raise InvariantError(f"the soak's text differs from the script: {mismatch}")
    drift_ms = _measure_drift_ms(subscriber) + FRAME_MS // 2  # Word times are rounded to frames.
    growth = {service: max(rss) / rss[0] - 1 for service, rss in rss_by_service.items()}
    print(
        f"Soak: {end_ms / 3_600_000:.1f} hours in {time.monotonic() - started_at:.0f} s; all {len(text)} words are",
        end=" ",
    )
    print(f"in the log and the file; drift is under {drift_ms} ms. Memory after warm-up, and its growth:")
    for service, rss in rss_by_service.items():
        print(f"  {service:15}{rss[0] / 2**20:4.0f} MiB {growth[service]:+6.1%}")
    if drift_ms > MAX_DRIFT_MS or max(growth.values()) > MAX_MEMORY_GROWTH:
        raise InvariantError(f"the limits are {MAX_DRIFT_MS} ms and {MAX_MEMORY_GROWTH:.0%}")


def _measure_drift_ms(subscriber: Subscriber) -> int:
    """Return the largest difference between a sentence's `end_ms` and the end of its last word in the script."""
    script_words, max_drift_ms = script.generate_words(), 0
    for commit in subscriber.commits:
        for _ in commit.text.split():
            word = next(script_words)
        if commit.final:
            max_drift_ms = max(max_drift_ms, abs(commit.end_ms - word.start_ms - WORD_AUDIO_MS))
    return max_drift_ms
