"""Complete sessions through the services, with scripted models, on both buses."""

import asyncio
import contextlib

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from livesub import Livesub
from livesub.asr.audio_tail import MAX_TAIL_MS
from livesub.asr.recogniser import Hypothesis
from livesub.bus.nats.local_server import run_local_nats_server
from livesub.errors import LivesubError, UnavailableError, UsageError
from livesub.gateway.sessions.running_session import RunningSession
from livesub.gateway.sessions.session_factory import build_session
from livesub.gateway.sessions.session_task import SessionTask
from livesub.runtime.tasks import TaskSet
from livesub.v1.messages_pb2 import Session, Word
from tests.support.audio_files import encode_wav
from tests.support.scripted import (
    ScriptedDraftGenerator,
    ScriptedRecogniser,
    create_scripted_container,
    join_text_by_language,
    synthesize_speech,
)

TALK = "We open a new library in the spring. It has a garden on the roof. Come and see it."

pytestmark = pytest.mark.usefixtures("no_task_left")


@pytest.fixture
def translate(nats_url):
    async def translate_script(script, recogniser=None, draft_generator=None, **settings):
        async with Livesub(
            create_scripted_container(recogniser, draft_generator, nats=nats_url, **settings)
        ) as livesub:
            return [commit async for commit in livesub.translate(encode_wav(synthesize_speech(script)))]

    return translate_script


def split_sentences(commits, lang="de"):
    text = "".join(commit.text + "\n" * commit.final for commit in commits if commit.lang == lang)
    return [line.strip() for line in text.splitlines()]


@pytest.mark.parametrize("policy", ["alignatt", "paper", "agreement", "hold:2"])
async def test_text_is_committed_mid_sentence_in_order(translate, policy):
    commits = await translate(TALK, policy=policy, to="de,en")
    assert join_text_by_language(commits) == {"de": TALK.upper(), "en": TALK}
    for lang in ("de", "en"):
        lang_commits = [commit for commit in commits if commit.lang == lang]
        assert [commit.seq for commit in lang_commits] == list(range(1, len(lang_commits) + 1))
        assert not lang_commits[0].final
        assert sum(commit.final for commit in lang_commits) == 3
        assert all(commit.start_ms <= commit.end_ms <= commit.audio_ms for commit in lang_commits)


async def test_sentence_latency_commits_complete_sentences(translate):
    assert [commit.final for commit in await translate(TALK, latency="sentence")] == [True] * 3


async def test_long_pause_flushes_and_adds_no_later_lag(translate):
    commits = await translate("we stop here without a mark, <59840> Then we go on and on and on.")
    assert split_sentences(commits) == ["WE STOP HERE WITHOUT A MARK,", "THEN WE GO ON AND ON AND ON."]
    flush_index = next(index for index, commit in enumerate(commits) if commit.final)
    assert commits[flush_index].audio_ms < 1920 + 3000
    assert commits[flush_index + 1].audio_ms < 61760 + 2500


@pytest.mark.parametrize("policy", ["alignatt", "paper"])
@pytest.mark.slow
async def test_unpunctuated_speech_is_split_at_words_with_bounded_audio_tail(translate, policy):
    script, recogniser = " ".join(f"w{n}" + "," * (n % 29 == 0) for n in range(560)), ScriptedRecogniser()
    commits = await translate(script, recogniser, to="de,en", policy=policy)
    assert join_text_by_language(commits) == {"de": script.upper() + ".", "en": script + "."}
    assert max(recogniser.utterance_durations_ms) < MAX_TAIL_MS


async def test_sliding_window_neither_drops_nor_duplicates_words(translate):
    script, recogniser = " ".join(f"W{n}" + "." * (n % 31 == 30) for n in range(124)), ScriptedRecogniser()
    recogniser.window_ms = 2000
    commits = await translate(script, recogniser, to="de,en")
    assert join_text_by_language(commits) == {"de": script, "en": script}
    assert max(recogniser.utterance_durations_ms) < 4000


async def test_abbreviations_numbers_and_short_pauses_do_not_end_sentence(translate):
    script = "Dr. Lee paid 3.5 dollars in the U.S. Senate <640> and left. She came back."
    assert split_sentences(await translate(script)) == [
        "DR. LEE PAID 3.5 DOLLARS IN THE U.S. SENATE AND LEFT.",
        "SHE CAME BACK.",
    ]


async def test_late_sentence_boundary_duplicates_no_words(translate):
    class LateBoundaryRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            hypothesis = await super().transcribe_utterance(utterance)
            if len(hypothesis.words) < 13 and "here." in "".join(hypothesis.words):
                change_case = str.upper if len(self.utterance_durations_ms) % 2 else str.lower  # Never stable.
                hypothesis.words[:] = [change_case(word.rstrip(".")) for word in hypothesis.words]
            return hypothesis

    script = "It ends here. Then a lot more is said before the end is found at last and it goes on."
    text = join_text_by_language(await translate(script, LateBoundaryRecogniser()))["de"]
    assert text.replace(".", "") == script.upper().replace(".", "")


async def test_revised_word_does_not_change_committed_text(translate):
    class RevisingRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            hypothesis = await super().transcribe_utterance(utterance)
            if len(self.utterance_durations_ms) == 1:
                hypothesis.words[0] = "Wee"
            return hypothesis

    commits = await translate("We open a new library in the spring.", RevisingRecogniser(), chunk_ms=1700)
    assert split_sentences(commits) == ["WEE OPEN A NEW LIBRARY IN THE SPRING."]


@pytest.mark.parametrize(
    ("corrupt_tokens", "expected_text"),
    [
        (lambda tokens: tokens[:1] + [(" LA", 0), (" DI", 0)] * 20, "WE LA DI LA DI OPEN A NEW LIBRARY IN THE SPRING."),
        (lambda tokens: tokens[:1], "WE OPEN A NEW LIBRARY IN THE SPRING."),
        (lambda tokens: [(text.lower(), word) for text, word in tokens], "we open A NEW LIBRARY IN THE SPRING."),
    ],
    ids=["loops", "ends early", "keeps the source language"],
)
async def test_rest_of_a_corrupt_draft_is_translated_separately(translate, corrupt_tokens, expected_text):
    class CorruptingDraftGenerator(ScriptedDraftGenerator):
        def translate_words(self, request):
            tokens = super().translate_words(request)
            return corrupt_tokens(tokens) if request.source[0].strip() == "We" else tokens

    assert split_sentences(await translate(TALK, draft_generator=CorruptingDraftGenerator())) == [
        expected_text,
        "IT HAS A GARDEN ON THE ROOF.",
        "COME AND SEE IT.",
    ]


async def test_speech_without_words_is_reported_as_gaps(translate):
    class EmptyResultRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            await super().transcribe_utterance(utterance)
            return Hypothesis([])

    commits = await translate("noise " * 200, recogniser := EmptyResultRecogniser())
    assert {(commit.text, commit.gap_reason) for commit in commits} == {("", "unrecognised")}
    assert sum(commit.end_ms - commit.start_ms for commit in commits) == pytest.approx(200 * 320, abs=500)
    assert max(recogniser.utterance_durations_ms) < MAX_TAIL_MS + 1000


async def test_idle_session_and_blocked_language_do_not_block_others(nats_url):
    class BlockingDraftGenerator(ScriptedDraftGenerator):
        name = "blocking"

        async def generate_drafts(self, request):
            await released.wait()
            async for draft in super().generate_drafts(request):
                yield draft

    released, other_script = asyncio.Event(), "Something else is said here."
    container = create_scripted_container(
        draft_generator={"de": ScriptedDraftGenerator(), "fr": BlockingDraftGenerator()}, nats=nats_url
    )
    async with Livesub(container) as livesub, RunningSession(livesub.bus, build_session(container.settings, Session())):

        async def collect_text(script, to):
            commits = []
            async for commit in livesub.translate(encode_wav(synthesize_speech(script)), to):
                commits.append(commit)
                if join_text_by_language(commits) == {"de": TALK.upper()}:
                    released.set()
            return join_text_by_language(commits)

        first, second = await asyncio.gather(collect_text(TALK, "de,fr"), collect_text(other_script, "de"))
    assert first == {"de": TALK.upper(), "fr": TALK.upper()}
    assert second == {"de": other_script.upper()}


async def test_failed_language_does_not_affect_others(nats_url):
    class FailingDraftGenerator(ScriptedDraftGenerator):
        name = "failing"

        def translate_words(self, request):
            raise RuntimeError("out of memory")

    commits = []
    async with Livesub(
        create_scripted_container(
            draft_generator={"de": ScriptedDraftGenerator(), "fr": FailingDraftGenerator()}, nats=nats_url
        )
    ) as livesub:
        with pytest.raises(LivesubError, match="out of memory"):
            async for commit in livesub.translate(encode_wav(synthesize_speech(TALK)), "de,fr"):
                commits.append(commit)
    assert join_text_by_language(commits) == {"de": TALK.upper(), "fr": ""}


async def test_recogniser_error_fails_session_with_its_message(translate):
    class FailingRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            raise RuntimeError("out of memory")

    with pytest.raises(LivesubError, match="out of memory"):
        await translate(TALK, FailingRecogniser())
    with pytest.raises(UsageError, match="does not recognise Finnish"):
        await translate(TALK, source="fi")


@pytest.mark.slow
async def test_nats_outage_fails_session():
    with contextlib.ExitStack() as server:
        async with Livesub(
            create_scripted_container(nats=server.enter_context(run_local_nats_server()), failover_s=1)
        ) as livesub:
            with pytest.raises(UnavailableError):
                async for _ in livesub.translate(encode_wav(synthesize_speech(TALK * 3)), realtime=True):
                    server.close()


async def run_live_session(container, producer, timed_words=False):
    async with Livesub(container) as livesub:
        session = build_session(container.settings, Session(live=True, timed_words=timed_words))
        task = SessionTask(RunningSession(livesub.bus, session), producer, TaskSet())
        return [commit async for commit in task.follow_commits()]


async def test_slow_recogniser_skips_live_audio_and_reports_gap(nats_url):
    class SlowRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            await sent.wait()
            await asyncio.sleep(0.2)
            return await super().transcribe_utterance(utterance)

    async def send_speech(session):
        await session.send_audio(synthesize_speech(" ".join(f"Say w{n} now." for n in range(100))))
        sent.set()

    sent, container = asyncio.Event(), create_scripted_container(recogniser := SlowRecogniser(), nats=nats_url)
    commits = await run_live_session(container, send_speech)
    assert sum(commit.end_ms - commit.start_ms for commit in commits if commit.gap) > 30_000
    assert join_text_by_language(commits)["de"].endswith("SAY W99 NOW.")
    assert len(recogniser.utterance_durations_ms) < 25


async def test_slow_translator_skips_live_sentences_and_reports_gaps(nats_url):
    class SlowDraftGenerator(ScriptedDraftGenerator):
        async def generate_drafts(self, request):
            await asyncio.sleep(0.02)
            async for draft in super().generate_drafts(request):
                yield draft

    words = [Word(text=f"Word{n}.", start_ms=n * 1000, end_ms=n * 1000 + 900) for n in range(120)]
    container = create_scripted_container(draft_generator=SlowDraftGenerator(), nats=nats_url)
    commits = await run_live_session(container, lambda session: session.send_words(words), timed_words=True)
    assert sum(commit.gap for commit in commits) > 30
    assert sum(commit.gap or commit.final for commit in commits) == 120
    assert join_text_by_language(commits)["de"].endswith("WORD119.")


async def test_draft_generation_stops_at_policy_stop_point():
    class OvergeneratingDraftGenerator(ScriptedDraftGenerator):
        def translate_words(self, request):
            return super().translate_words(request) + ([] if request.whole else [(f" X{n}", 0) for n in range(40)])

    async with Livesub(
        create_scripted_container(draft_generator=(draft_generator := OvergeneratingDraftGenerator()))
    ) as livesub:
        commits = [commit async for commit in livesub.translate(encode_wav(synthesize_speech(TALK)))]
    assert join_text_by_language(commits)["de"] == TALK.upper()
    assert draft_generator.tokens_sent < 5 * len(draft_generator.requests)


async def test_each_chunk_has_one_trace_with_one_span_per_service(translate):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    if not isinstance(trace.get_tracer_provider(), TracerProvider):
        trace.set_tracer_provider(provider)
    trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(exporter))
    await translate(TALK)
    traces = {}
    for span in exporter.get_finished_spans():
        traces.setdefault(span.context.trace_id, []).append(span.name)
        assert "library" not in span.to_json().lower()
    exporter.shutdown()
    assert ["aligner", "asr", "gateway", "mt-engine", "policy", "publisher"] in map(sorted, traces.values())
    assert all(names.count("gateway") <= 1 for names in traces.values())
