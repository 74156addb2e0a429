"""Sessions with a forced aligner or with estimated word times, on tiny random models."""

import asyncio
import json

import pytest

from livesub import Livesub
from livesub.app.service_container import ServiceContainer
from livesub.asr.audio_tail import MAX_TAIL_MS
from livesub.asr.qwen_reference import strip_stable_prefix
from livesub.asr.recogniser import Hypothesis
from livesub.bus import subjects
from livesub.bus.memory import MemoryBus
from livesub.config.settings import Settings
from livesub.errors import LivesubError, UsageError
from livesub.gateway.sessions.running_session import RunningSession
from livesub.gateway.sessions.session_factory import build_session
from livesub.models import hub
from livesub.models.hardware_config import HardwareConfig
from livesub.v1.messages_pb2 import Alignment, AlignRequest, Session
from tests.support import tiny_qwen
from tests.support.audio_files import encode_wav
from tests.support.scripted import (
    ScriptedRecogniser,
    ScriptedVoiceDetector,
    create_scripted_container,
    join_text_by_language,
    synthesize_speech,
)

pytestmark = pytest.mark.slow

# Word lengths vary widely, so that times estimated from them have large errors.
SOURCE_TEXT = "I am in a zoo. Extraordinarily uncharacteristic hippopotamuses swim. So do we all. It is a joy."


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen")
    models = {"asr_model": tiny_qwen.build_recogniser(), "aligner_model": tiny_qwen.build_aligner()}
    return {role: tiny_qwen.save_model(root / role, model) for role, model in models.items()}


class NoAttentionRecogniser(ScriptedRecogniser):
    needs_aligner = True

    async def transcribe_utterance(self, utterance):
        return Hypothesis((await super().transcribe_utterance(utterance)).words)


async def collect_commits(container, pcm):
    async with Livesub(container) as livesub:
        return [commit async for commit in livesub.translate(encode_wav(pcm))]


@pytest.mark.parametrize(
    ("stable", "text", "expected"),
    [
        ("", "All new", "All new"),
        ("We like the", "we like, the cat and the dog", " cat and the dog"),
        ("I scream for", "Ice cream for you", " you"),
        ("So um we go", "So we go home", " home"),
        ("We all want to go", "Well, we all want to go home", " home"),
        ("We go home", "We go", ""),
        ("We go", "", ""),
        ("今天我门", "今天我们介绍", "介绍"),
    ],
)
def test_reference_recogniser_strips_the_stable_prefix(stable, text, expected):
    assert strip_stable_prefix(stable, text) == expected


async def test_with_estimated_times_sentences_end_only_at_pauses(caplog):
    pcm = synthesize_speech(f"{SOURCE_TEXT} <2000> {SOURCE_TEXT}")
    commits = await collect_commits(create_scripted_container(NoAttentionRecogniser(), to="en", device="cpu"), pcm)
    assert join_text_by_language(commits) == {"en": f"{SOURCE_TEXT} {SOURCE_TEXT}"}
    assert sum(commit.final for commit in commits) == 2
    (line,) = [record.getMessage() for record in caplog.records if "estimated" in record.getMessage()]
    assert line.startswith("English:") and "--aligner-model" in line


@pytest.mark.parametrize(("word_count", "chunk_ms"), [(100, 850), (100, 100), (100, 5000), (37, 4000), (38, 850)])
async def test_with_estimated_times_long_speech_is_split_at_a_short_pause(word_count, chunk_ms):
    recogniser, source_words = NoAttentionRecogniser(), [f"word{number}" for number in range(word_count)]
    script = " <400> ".join(" ".join(source_words[start : start + 4]) for start in range(0, word_count, 4))
    commits = await collect_commits(
        create_scripted_container(recogniser, to="en", device="cpu", chunk_ms=chunk_ms), synthesize_speech(script)
    )
    assert join_text_by_language(commits)["en"].replace(".", "").split() == source_words
    assert max(recogniser.utterance_durations_ms) < MAX_TAIL_MS


async def test_recogniser_with_attention_loads_no_aligner(model_directories):
    container = create_scripted_container(to="en", aligner_model=model_directories["aligner_model"])
    await container.preload_models()
    assert join_text_by_language(await collect_commits(container, synthesize_speech(SOURCE_TEXT))) == {
        "en": SOURCE_TEXT
    }
    assert not container.aligners.loaded_models


async def test_aligner_is_loaded_before_any_audio(model_directories):
    container = create_scripted_container(
        NoAttentionRecogniser(), to="en", device="cpu", aligner_model=model_directories["aligner_model"]
    )
    async with Livesub(container) as livesub, RunningSession(livesub.bus, build_session(container.settings, Session())):
        assert len(container.aligners.loaded_models) == 1


async def test_unsupported_language_gets_estimated_times_and_one_warning(model_directories, caplog):
    container, bus = ServiceContainer(Settings.load(device="cpu", **model_directories)), MemoryBus()
    await container.register_services(bus, [subjects.ALIGNER])

    def request_alignment(lang, words):
        request = AlignRequest(lang=lang, words=words, start_ms=500, end_ms=1500, pcm=bytes(32_000))
        return bus.call_unary(subjects.ALIGNER, request, Alignment)

    requests = [("cs", ["Dobrý", " den"]), ("cs", ["Ahoj"]), ("en", ["Good", " day"]), ("en", ["…"])]
    replies = await asyncio.gather(*(request_alignment(lang, words) for lang, words in requests))
    await bus.close()
    assert [reply.estimated for reply in replies] == [True, True, False, True]
    assert [[word.text for word in reply.words] for reply in replies] == [words for _, words in requests]
    (line,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert line.startswith("Czech: word times are estimated")


async def test_unavailable_aligner_is_an_error_only_when_named(monkeypatch, caplog):
    def deny_access(entry):
        raise hub.ModelUnavailableError(f"the hub answers 403 for {entry.name}")

    monkeypatch.setattr(hub, "fetch_model", deny_access)
    monkeypatch.setattr(HardwareConfig, "from_settings", lambda _: HardwareConfig("cuda", gpu_gib=80))
    commits = await collect_commits(
        create_scripted_container(NoAttentionRecogniser(), to="en"), synthesize_speech(SOURCE_TEXT)
    )
    assert join_text_by_language(commits) == {"en": SOURCE_TEXT}
    assert "403 for Qwen/Qwen3-ForcedAligner-0.6B-hf" in caplog.text
    with pytest.raises(LivesubError, match="403 for some/aligner"):
        await collect_commits(
            create_scripted_container(NoAttentionRecogniser(), to="en", aligner_model="some/aligner"),
            synthesize_speech(SOURCE_TEXT),
        )


@pytest.mark.parametrize("precision", [None, "float32", "bfloat16"])
async def test_file_captions_are_reproducible(model_directories, precision):
    pcm = synthesize_speech("one two three four five six seven eight")

    async def run_session():
        container = ServiceContainer(
            Settings.load(to="en", device="cpu", precision=precision, threads=1, **model_directories)
        )
        container.detector_factory = ScriptedVoiceDetector
        commits = await collect_commits(container, pcm)
        assert [len(models.loaded_models) for models in (container.recognisers, container.aligners)] == [1, 1]
        assert all(commit.start_ms <= commit.end_ms <= commit.audio_ms for commit in commits)
        return [(commit.text, commit.start_ms, commit.end_ms) for commit in commits]

    first_run = await run_session()
    assert first_run and first_run == await run_session()


async def test_checkpoint_with_tied_embeddings_loads(tmp_path):
    directory = tiny_qwen.save_model(tmp_path, tiny_qwen.build_recogniser(tied=True))
    recogniser = await ServiceContainer(Settings.load(device="cpu", asr_model=directory)).recognisers.get_model("cs")
    assert recogniser.supports_language("cs") and not recogniser.supports_language("sw")


async def test_wrong_checkpoint_type_is_rejected(model_directories, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_asr", "thinker_config": {"a": 1}}))
    for role, settings, message in [
        ("recognisers", {"asr_model": model_directories["aligner_model"]}, "not a recogniser"),
        ("aligners", {"aligner_model": model_directories["asr_model"]}, "not a forced aligner"),
        ("recognisers", {"asr_model": str(tmp_path)}, "use its -hf variant"),
        ("aligners", {"asr_backend": "qwen-asr", **model_directories}, "without -hf"),
        ("recognisers", {"asr_backend": "qwen-asr", "asr_model": str(tmp_path)}, "needs an environment"),
    ]:
        with pytest.raises(UsageError, match=message):
            await getattr(ServiceContainer(Settings.load(device="cpu", **settings)), role).get_model("en")
