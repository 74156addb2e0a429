"""Whisper base, Silero and t5-small on real audio, with default settings."""

import difflib
import io

import av
import numpy as np
import pytest
import pytest_asyncio
import torch
from transformers import pipeline

from livesub import Livesub
from livesub.asr import loading
from livesub.asr.recogniser import Utterance
from livesub.config.settings import Settings
from livesub.errors import LivesubError
from livesub.messages.audio import decode_pcm
from tests.support.audio_files import decode_audio_file, encode_wav
from tests.support.scripted import join_text_by_language

pytestmark = pytest.mark.slow

MODELS = {"asr_model": "openai/whisper-base", "mt_model": "google-t5/t5-small", "device": "cpu"}
module_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def translate_media():
    async with Livesub(**MODELS) as livesub:

        async def collect_commits(media, to="de,en", **session):
            return [commit async for commit in livesub.translate(media, to, **session)]

        yield collect_commits


@pytest.fixture(scope="module")
def short_clip(clip):
    """The PCM of the clip's first two sentences."""
    return decode_audio_file(clip)[: 16 * 8100]


def normalize_words(text):
    return "".join(char for char in text.lower() if char.isalnum() or char.isspace()).split()


def compute_similarity(first, second):
    return difflib.SequenceMatcher(None, normalize_words(first), normalize_words(second), autojunk=False).ratio()


@module_loop
async def test_clip_is_recognised_and_translated_incrementally(translate_media, clip):
    commits = await translate_media(clip)
    assert compute_similarity(join_text_by_language(commits)["en"], clip.with_name("script.txt").read_text()) > 0.93
    assert {"bibliothek", "garten", "wetter"} <= set(normalize_words(join_text_by_language(commits)["de"]))
    german = [commit for commit in commits if commit.lang == "de"]
    assert sum(commit.final for commit in german) == 5
    assert len(german) > 12


@module_loop
async def test_minute_of_silence_does_not_affect_accuracy_or_lag(translate_media, short_clip):
    period_samples = 16 * 850 * 80
    audio = np.concatenate([short_clip, np.zeros(period_samples - len(short_clip), "<i2"), short_clip])
    commits = await translate_media(encode_wav(audio.tobytes()), "de")
    before = [commit for commit in commits if commit.audio_ms < 11_000]
    after = [commit for commit in commits if commit.audio_ms > 68_000]
    assert before + after == commits
    assert before[-1].final
    assert (
        normalize_words(join_text_by_language(before)["de"])[0]
        == normalize_words(join_text_by_language(after)["de"])[0]
    )
    assert compute_similarity(join_text_by_language(before)["de"], join_text_by_language(after)["de"]) > 0.8
    assert after[0].audio_ms - 68_000 <= before[0].audio_ms


@module_loop
async def test_very_quiet_speech_is_recognised(translate_media, short_clip, clip):
    expected = " ".join(clip.with_name("script.txt").read_text().splitlines()[:2])
    commits = await translate_media(encode_wav((short_clip // 100).tobytes()), "en")
    assert compute_similarity(join_text_by_language(commits)["en"], expected) > 0.9


@module_loop
async def test_silence_hiss_and_hum_produce_no_text(translate_media):
    hiss = np.random.default_rng(0).normal(0, 60, 160_000)
    hum = 3000 * np.sin(np.arange(160_000) * 2 * np.pi * 50 / 16_000)
    assert await translate_media(encode_wav(np.concatenate([0 * hiss, hiss, hum + hiss]).astype("<i2").tobytes())) == []


@module_loop
async def test_music_applause_and_noise_produce_no_text(translate_media, data):
    results = {path.name: join_text_by_language(await translate_media(path)) for path in (data / "nonspeech").iterdir()}
    assert results
    assert results == {name: {} for name in results}


@module_loop
async def test_every_media_file_is_translated_or_rejected_by_name(translate_media, data):
    results = {}
    for path in sorted((data / "media").glob("*/*")):
        if path.name == "test-no-audio-segment.ts":
            with pytest.raises(LivesubError, match=path.name):
                await translate_media(path)
        else:
            results[path.name] = join_text_by_language(await translate_media(path, chunk_ms=3000))
    reference_text = (data / "speech/demo/printing.txt").read_text()
    for name, result in results.items():
        if name.startswith(("speech", "video", "p001")):
            assert result["de"], name
        if name.startswith(("speech", "video")):  # 8 kHz, 5.1, AAC and MPEG-TS copies of one recording.
            assert (
                compute_similarity(result["en"], " ".join(reference_text.split()[: len(result["en"].split())])) > 0.8
            ), name


async def test_whisper_output_is_independent_of_hints_and_matches_the_full_window(short_clip):
    settings = Settings(**MODELS, precision="float32")
    whisper = await loading.load_model(settings, *loading.select_model(settings, "en"))
    samples = decode_pcm(short_clip.tobytes())
    without_hint = whisper.decode_utterance(Utterance(samples, "en"))[0]
    for hint in ["Good morning and welcome to the", "Good evening and welcome to the local news. The town will"]:
        assert (
            whisper.decode_utterance(Utterance(samples, "en", hint=hint, language_start=0))[0].output
            == without_hint.output
        )

    with torch.no_grad():
        full_window_text = pipeline("automatic-speech-recognition", MODELS["asr_model"], device="cpu")(samples)["text"]
    assert normalize_words(
        "".join((await whisper.transcribe_utterance(Utterance(samples, "en"))).words)
    ) == normalize_words(full_window_text)


@module_loop
@pytest.mark.parametrize("speech_channel", [2, 0])
async def test_surround_speech_is_recognised_in_spite_of_noise(translate_media, short_clip, clip, speech_channel):
    """The noise is in the other four main channels for speech in the centre, and else in the centre."""
    channels = np.zeros((len(short_clip), 6))
    noisy_channels, level = ([0, 1, 4, 5], short_clip.std()) if speech_channel == 2 else ([2], short_clip.std() / 8)
    channels[:, noisy_channels] = np.random.default_rng(0).normal(0, level, (len(short_clip), len(noisy_channels)))
    channels[:, speech_channel] = short_clip
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", 16_000, layout="5.1")
        frame = av.AudioFrame.from_ndarray(channels.astype("<i2").reshape(1, -1), "s16", "5.1")
        frame.sample_rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    text = join_text_by_language(await translate_media(io.BytesIO(file.getvalue()), "en"))["en"]
    assert compute_similarity(text, " ".join(clip.with_name("script.txt").read_text().splitlines()[:2])) > 0.9


@module_loop
async def test_another_language_gives_a_gap_and_no_invented_text(translate_media, short_clip, data):
    french = decode_audio_file(data / "speech/non-english/fr.opus")
    commits = await translate_media(encode_wav(np.concatenate([short_clip, french, short_clip]).tobytes()), "en")
    expected = join_text_by_language(await translate_media(encode_wav(short_clip.tobytes()), "en"))["en"]
    assert compute_similarity(join_text_by_language(commits)["en"], f"{expected} {expected}") > 0.9
    assert {commit.source_lang for commit in commits if commit.gap} == {"fr"}
