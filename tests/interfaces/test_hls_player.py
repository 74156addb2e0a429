"""From an SRT feed to subtitles in hls.js. Each cue's time, read from the picture, is compared with its speech."""

import dataclasses

import numpy as np
import pytest

from livesub.messages.audio import SAMPLE_RATE
from livesub.messages.pts import PTS_PERIOD_S
from tests.support import scripted
from tests.support.audio_files import encode_wav
from tests.support.credentials import TOKENS
from tests.support.live_stream import SenderRun, list_displayed_words, play_live_stream, skip_without_tools

pytestmark = pytest.mark.slow

# The pauses are long enough to close a sentence. Within a sentence, the aligner may assign a pause to either word.
TALK = (
    "<1600> our train leaves today. <2300> please board very soon thanks all. <1900> "
    "<1500> here comes more. <2300> nothing stays behind. <1280>"
)
GERMAN = "Unser Zug fährt heute. Bitte steigt sehr bald danke allen. Hier kommt mehr. Nichts bleibt zurück."
FIRST_RUN_S, SECOND_RUN_S = 9, 7
SOURCE_WORDS = [word for word in TALK.split() if word[0] != "<"]


def get_word_starts_s():
    durations_ms = [int(word[1:-1]) if word[0] == "<" else scripted.WORD_MS for word in TALK.split()]
    return [sum(durations_ms[:index]) / 1000 for index, word in enumerate(TALK.split()) if word[0] != "<"]


def write_tones(path):
    """Encode each word as a frequency, because AAC does not preserve levels. Return the level that maps to 0 Hz."""
    base_level = len(scripted.VOCABULARY)
    levels = np.frombuffer(scripted.synthesize_speech(TALK), "<i2")
    phases = 2 * np.pi * 250 * (levels - base_level) * np.arange(len(levels)) / SAMPLE_RATE
    path.write_bytes(encode_wav((9000 * (levels > 0) * np.sin(phases)).astype("<i2")).read())
    return base_level


class ToneVoiceDetector(scripted.ScriptedVoiceDetector):
    def __call__(self, samples):
        return super().__call__(samples * (abs(samples) > 0.1))


class ToneRecogniser(scripted.ScriptedRecogniser):
    def __init__(self, base_level):
        super().__init__()
        self._base_level = base_level

    async def transcribe_utterance(self, utterance):
        frames = np.pad(utterance.samples, (0, -len(utterance.samples) % 512)).reshape(-1, 512)
        spectra = abs(np.fft.rfft(frames))
        levels = (self._base_level + np.rint(spectra.argmax(1) / 8)) * (spectra.max(1) > 25)
        return await super().transcribe_utterance(dataclasses.replace(utterance, samples=levels.repeat(512) / 32768))


class DictionaryDraftGenerator(scripted.ScriptedDraftGenerator):
    def translate_words(self, request):
        pairs = zip(SOURCE_WORDS, GERMAN.split(), strict=True)
        dictionary = {source.strip("."): target.strip(".") for source, target in pairs}
        return [
            (" " + dictionary[word.strip(" .")] + "." * word.endswith("."), index)
            for index, word in enumerate(request.source)
        ]


@pytest.mark.parametrize(
    ("segment_type", "runs"),
    [
        # Both runs cross the PTS wraparound, with the same timestamps.
        (
            "mpegts",
            [SenderRun(0, FIRST_RUN_S, PTS_PERIOD_S - 4), SenderRun(FIRST_RUN_S, SECOND_RUN_S, PTS_PERIOD_S - 4)],
        ),
        ("fmp4", [SenderRun(FIRST_RUN_S, SECOND_RUN_S, 5000)]),
    ],
    ids=["wrap and restart", "fMP4"],
)
async def test_hls_js_displays_each_word_once_in_sync_with_its_speech(tmp_path, segment_type, runs):
    skip_without_tools()
    audio_path = tmp_path / "talk.wav"
    container = scripted.create_scripted_container(
        ToneRecogniser(write_tones(audio_path)), DictionaryDraftGenerator(), allow_hosts=["127.0.0.1"], **TOKENS
    )
    container.detector_factory = ToneVoiceDetector
    playback = await play_live_stream(container, audio_path, runs, tmp_path, 4, segment_type)

    assert not playback["errors"]
    timed_words = zip(GERMAN.split(), get_word_starts_s(), strict=True)
    expected = [(word, start_s) for word, start_s in timed_words if start_s > runs[0].talk_offset_s]
    displayed = list_displayed_words(playback)
    assert [word for word, _ in displayed] == [word for word, _ in expected]
    offsets_ms = [round(1000 * (actual[1] - spoken[1])) for actual, spoken in zip(displayed, expected, strict=True)]
    print("offsets in ms:", offsets_ms)
    assert max(map(abs, offsets_ms)) <= 300
    assert max(map(len, playback["active"])) == 1
    assert {word for texts in playback["active"] for text in texts for word in text.split()} == dict(expected).keys()
