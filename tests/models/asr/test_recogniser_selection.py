import pytest
from huggingface_hub import try_to_load_from_cache

from livesub.asr import loading
from livesub.asr.recogniser import Utterance
from livesub.config.settings import Settings
from livesub.evaluation.word_error import normalize_words
from livesub.messages.audio import decode_pcm
from livesub.models import hub, machine_speed
from livesub.models.hardware_config import HardwareConfig
from tests.support.audio_files import decode_audio_file

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("cores", "speed", "targets", "expected_size"),
    [
        (2, 1, ["de"], "small"),
        (2, 1, ["it"], "base"),
        (2, 0.6, ["de"], "base"),
        (2, 2, ["it", "zh"], "small"),
        (1, 0.3, ["de"], "tiny"),
        (16, 1, ["it", "zh", "source"], "large-v3-turbo"),
    ],
)
def test_the_recogniser_gets_what_the_translators_leave(monkeypatch, cores, speed, targets, expected_size):
    monkeypatch.setattr(HardwareConfig, "from_settings", lambda _: HardwareConfig(cores=cores))
    monkeypatch.setattr(loading, "get_core_speed", lambda _: speed)
    monkeypatch.setattr(hub, "fetch_model", lambda _: None)
    assert loading.select_model(Settings(), "en", *targets)[0].name == f"openai/whisper-{expected_size}"


def test_the_speed_is_measured_once_unless_its_file_is_damaged(monkeypatch, tmp_path):
    hardware = HardwareConfig(cache_directory=tmp_path)
    assert (speed := machine_speed.get_core_speed(hardware)) > 0
    monkeypatch.setattr(machine_speed, "measure_core_speed", lambda _: 99.0)
    assert machine_speed.get_core_speed(hardware) == speed
    next(tmp_path.rglob("*.json")).write_text("{")
    assert machine_speed.get_core_speed(hardware) == 99


async def test_turbo_transcribes_short_and_long_windows(clip):
    """It runs only if the 1.6 GB model is cached."""
    if not try_to_load_from_cache(name := "openai/whisper-large-v3-turbo", "model.safetensors"):
        pytest.skip(f"{name} is not cached")
    settings, samples = Settings(asr_model=name, device="cpu"), decode_pcm(decode_audio_file(clip).tobytes())
    recogniser = await loading.load_model(settings, *loading.select_model(settings, "en"))
    expected_words = normalize_words(clip.with_name("script.txt").read_text())
    for duration_ms, word_count in ((1500, 2), (3500, 6)):
        words = (await recogniser.transcribe_utterance(Utterance(samples[: 16 * duration_ms], "en"))).words
        assert normalize_words("".join(words))[:word_count] == expected_words[:word_count]
