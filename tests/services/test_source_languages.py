"""Source languages other than English, named or detected."""

import random
from dataclasses import replace

import numpy as np
import pytest

from livesub import Livesub
from livesub.asr.recogniser import Hypothesis
from livesub.errors import UsageError
from livesub.evaluation.word_error import compute_word_error_rate
from livesub.messages.attention_slices import pack_attention, unpack_attention
from livesub.v1.messages_pb2 import Word
from tests.support.audio_files import encode_wav
from tests.support.scripted import (
    ScriptedDraftGenerator,
    ScriptedRecogniser,
    create_scripted_container,
    join_text_by_language,
    synthesize_speech,
)
from tests.support.server import connect_audio_socket, get_transcript_text, run_server


async def test_detected_language_selects_captions_or_translation(nats_url):
    generator = ScriptedDraftGenerator()
    async with run_server(create_scripted_container(draft_generator=generator, nats=nats_url)) as http:
        created = await http.post("/v1/sessions", json={"id": "talk", "from": "Auto", "to": "de,it"})
        assert created.json()["from"] == "auto"
        async with connect_audio_socket(http, "talk") as socket:
            await socket.send(synthesize_speech("<6000> <it> Uno due e mezzo. <3000> Tre quattro."))
        await http.get("/v1/sessions/talk/languages/de/events")
        assert (await http.post("/v1/sessions/talk/end")).json()["from"] == "it"
        assert await get_transcript_text(http, "talk") == "UNO DUE E MEZZO. TRE QUATTRO."
        assert await get_transcript_text(http, "talk", "it") == "Uno due e mezzo. Tre quattro."
    assert {request.pair.source_lang for request in generator.requests} == {"it"}


async def test_auto_source_accepts_silence_and_rejects_timed_text():
    async with Livesub(create_scripted_container(source="auto")) as livesub:
        assert not [commit async for commit in livesub.translate(encode_wav(synthesize_speech("<5000>")))]
        with pytest.raises(UsageError, match="--from"):
            await anext(livesub.translate([Word(text="Ciao")]))


@pytest.mark.slow
async def test_whisper_detects_and_transcribes_six_languages(data):
    directory = data / "speech" / "non-english"
    async with Livesub(source="auto", asr_model="openai/whisper-base") as livesub:
        for lang in ("de", "es", "fr", "it", "ja", "zh"):
            commits = [commit async for commit in livesub.translate(directory / f"{lang}.opus", lang)]
            text = join_text_by_language(commits)[lang]
            assert compute_word_error_rate(((directory / f"{lang}.txt").read_text(), text)) < 50
            assert len(commits) > 1
    assert "项目" in text  # Simplified Chinese.


ENGLISH, GERMAN = (
    "One two three four five six seven eight nine.",
    "Eins zwei drei vier fünf sechs sieben acht neun zehn.",
)


async def translate_script(script, to="fr", recogniser=None, generator=None, **settings):
    async with Livesub(create_scripted_container(recogniser, generator, **settings)) as livesub:
        return [commit async for commit in livesub.translate(encode_wav(synthesize_speech(script)), to)]


@pytest.mark.parametrize("source", ["en,de", "auto"])
@pytest.mark.parametrize("pause", ["", "<300>", "<3000>"])
async def test_each_sentence_is_translated_from_its_language_or_passed_through(source, pause, nats_url):
    script, generator = f"<en> {ENGLISH} {pause} <de> {GERMAN} {pause} <en> {ENGLISH}", ScriptedDraftGenerator()
    commits = await translate_script(script, "de,en,source", generator=generator, source=source, nats=nats_url)
    assert join_text_by_language(commits) == {
        "de": f"{ENGLISH.upper()} {GERMAN} {ENGLISH.upper()}",
        "en": f"{ENGLISH} {GERMAN.upper()} {ENGLISH}",
        "source": f"{ENGLISH} {GERMAN} {ENGLISH}",
    }
    assert [commit.source_lang for commit in commits if commit.words] == ["en", "de", "en"]


async def test_language_that_is_not_allowed_gives_gaps_and_one_line(caplog):
    commits = await translate_script(f"<en> {ENGLISH} <de> {GERMAN} {GERMAN} <1000> <en> {ENGLISH}")
    assert join_text_by_language(commits)["fr"] == f"{ENGLISH} {ENGLISH}".upper()
    gaps = [commit for commit in commits if commit.gap]
    assert {(gap.gap_reason, gap.source_lang) for gap in gaps} == {("language", "de")}
    assert (gaps[0].start_ms, gaps[-1].end_ms) == pytest.approx((9 * 320, 29 * 320), abs=400)
    assert caplog.text.count("German") == 1


async def test_recogniser_without_language_probabilities_detects_each_sentence():
    class PlainRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            return replace(await super().transcribe_utterance(utterance), language_probability=None)

    commits = await translate_script(
        f"<de> {GERMAN * 2} <3000> <en> {ENGLISH}", "source", PlainRecogniser(), source="auto"
    )
    langs = [commit.source_lang for commit in commits if commit.words]
    assert (langs[0], langs[-1]) == ("de", "en")


@pytest.mark.parametrize("seed", range(6))
async def test_no_turn_is_lost_by_a_recogniser_that_stops_at_the_first_sentence_end(seed):
    class StoppingRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            hypothesis = await super().transcribe_utterance(utterance)
            count = next((at + 1 for at, word in enumerate(hypothesis.words) if word.endswith(".")), 0)
            rows = unpack_attention(hypothesis.attention)[:count]
            attention = pack_attention([*rows, np.zeros_like(rows[0])])
            return Hypothesis(hypothesis.words[:count], attention, list(range(count + 1)), language_probability=1)

    rng = random.Random(seed)
    turns = [" ".join(f"W{turn}x{index}" for index in range(rng.randint(3, 9))) + "." for turn in range(8)]
    script = " ".join(f"{turn} <{rng.randint(0, 300)}>" for turn in turns)
    commits = await translate_script(script, "en", StoppingRecogniser())
    assert join_text_by_language(commits)["en"] == " ".join(turns)
