"""The reference back end, on the real `qwen-asr` package with tiny random models."""

import contextlib
from dataclasses import replace
from pathlib import Path

import pytest

from livesub import Livesub
from livesub.aligner import loading as aligner_loading
from livesub.aligner.forced_aligner import assign_word_times
from livesub.app.service_container import ServiceContainer
from livesub.asr import loading as asr_loading
from livesub.asr.recogniser import Utterance
from livesub.bus.nats.local_server import run_local_nats_server
from livesub.config.settings import Settings
from livesub.models import hub
from livesub.models.catalogue import load_catalogue
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import AlignRequest
from tests.support.audio_files import decode_audio_file, encode_wav
from tests.support.processes import ServiceProcess
from tests.support.tiny_qwen import generate_audio


@pytest.fixture
def container(model_directories):
    return ServiceContainer(Settings.load(asr_backend="qwen-asr", device="cpu", threads=1, **model_directories))


def test_defaults_are_the_original_checkpoints(monkeypatch):
    monkeypatch.setattr(hub, "fetch_model", lambda entry: Path(entry.name))
    settings = Settings.load(asr_backend="qwen-asr")
    assert asr_loading.select_model(settings, "en")[0].name == "Qwen/Qwen3-ASR-1.7B"
    assert aligner_loading.select_model(settings, "en")[0].name == "Qwen/Qwen3-ForcedAligner-0.6B"


async def test_recogniser_ignores_hints_and_keeps_stable_words(container):
    recogniser, utterance = await container.recognisers.get_model("en"), Utterance(generate_audio(40_000), "en")
    assert all(map(recogniser.supports_language, load_catalogue().recogniser[0].languages))
    assert not recogniser.supports_language("sw")
    words = (await recogniser.transcribe_utterance(utterance)).words
    assert len(words) > 2
    assert (await recogniser.transcribe_utterance(replace(utterance, hint="quite wrong"))).words == words
    assert (await recogniser.transcribe_utterance(replace(utterance, stable="".join(words[:2])))).words == words
    revised = await recogniser.transcribe_utterance(replace(utterance, stable="Shown before"))
    assert "".join(revised.words).startswith("Shown before")


@pytest.mark.parametrize(
    ("lang", "text"),
    [
        ("en", "A state-of-the-art model — it’s 3.5% <timestamp> better."),
        ("zh", "今天我们介绍 AI。"),
        ("ja", "今日は私たちの新しい研究を紹介します。"),
        ("ko", "오늘 우리는 새로운 연구를 소개합니다."),
    ],
)
async def test_aligned_words_map_to_the_original_words(container, lang, text):
    aligner, words = await container.aligners.get_model(lang), split_words(text)
    assert aligner.supports_language(lang) and not aligner.supports_language("cs")
    aligned_words = await aligner.align_words(generate_audio(64_000), lang, words, live=True)
    assert "".join(word.text for word in aligned_words) == "".join(filter(str.isalnum, text))
    timed_words = assign_word_times(AlignRequest(words=words, end_ms=4000), aligned_words)
    assert [word.text for word in timed_words] == words
    assert (timed_words[0].start_ms, timed_words[-1].end_ms) == (aligned_words[0].start_ms, aligned_words[-1].end_ms)


async def test_session_runs_on_separate_service_processes(model_directories, clip, tmp_path):
    flags = ["--asr-backend", "qwen-asr", "--device", "cpu", "--threads", 1]
    flags += ["--asr-model", model_directories["asr_model"], "--aligner-model", model_directories["aligner_model"]]
    with run_local_nats_server() as url, contextlib.ExitStack() as exit_stack:
        services = {
            name: exit_stack.enter_context(ServiceProcess(tmp_path / name, ["service", name, "--nats", url, *flags]))
            for name in ("asr", "aligner", "policy")
        }
        for service in services.values():
            service.wait_until_ready()
        async with Livesub(nats=url, to="en") as livesub:
            commits = [commit async for commit in livesub.translate(encode_wav(decode_audio_file(clip)[:64_000]))]
    assert commits[-1].final and "".join(commit.text for commit in commits)
    assert all(commit.start_ms <= commit.end_ms <= commit.audio_ms for commit in commits)
    log = services["aligner"].log.read_text()
    assert model_directories["aligner_model"] in log and "estimated" not in log
