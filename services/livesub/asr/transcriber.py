"""Turns the speech in an audio tail into words, or into gaps if it gives none or its language is not allowed."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from livesub.asr import language_selector
from livesub.asr.audio_tail import AudioTail
from livesub.asr.language_selector import LanguageSelector
from livesub.asr.recogniser import Hypothesis, Recogniser, Utterance
from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.session_languages import list_allowed_langs
from livesub.errors import UsageError
from livesub.messages.audio import BYTES_PER_MS, SAMPLE_RATE, decode_pcm
from livesub.models.watchdog import ModelWatchdog
from livesub.text.languages import get_language_name, uses_spaces
from livesub.text.sentences import PAUSE_AFTER_MARK_MS
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Alignment, AlignRequest, Sentence, Session, Transcript

MAX_ROUNDS = 8  # Per step. Each recognises what the previous one left uncovered.
MIN_COPIED_WORDS = 4


class Transcriber:
    def __init__(self, bus: Bus, session: Session, recogniser: Recogniser, watchdog: ModelWatchdog[Recogniser]) -> None:
        self._watchdog, self._is_input_paused = watchdog, False
        self._bus, self._session, self._recogniser = bus, session, recogniser
        self._languages = LanguageSelector(list_allowed_langs(session), session.source_lang)
        self.tail = AudioTail(0, recogniser.window_ms)
        self.terms: list[str] = []
        self._is_sentence_verified = False  # Whether the open sentence's language has been detected.

    def restore_state(self, transcript: Transcript) -> None:
        self.tail = AudioTail.from_transcript(transcript, self._recogniser.window_ms)
        if transcript.lang and self._languages.is_allowed(transcript.lang):
            self._languages.lang, self._languages.is_known = transcript.lang, True

    def restart_tail(self, start_ms: int, transcript: Transcript) -> None:
        self._add_sentences(transcript, self.tail.split_at(self.tail.end_ms))
        self.tail = AudioTail(start_ms, self._recogniser.window_ms)

    async def prepare_language(self, lang: str) -> None:
        """Validate `lang`, and preload the forced aligner for it if the recogniser needs one."""
        if not self._recogniser.supports_language(lang):
            raise UsageError(f"{self._recogniser.name} does not recognise {get_language_name(lang)}")
        if self._recogniser.needs_aligner:
            await self._bus.call_unary(subjects.ALIGNER, AlignRequest(lang=lang), Alignment)

    async def transcribe_tail(self, transcript: Transcript, last: bool) -> None:
        """Recognise the pending speech, and fill in `transcript`. With `last`, no audio follows directly."""
        tail, self._is_input_paused = self.tail, last
        for _ in range(MAX_ROUNDS):
            state = tail.start_ms, self._languages.lang
            if (speech := tail.get_pending_speech(last)) and not await self._transcribe_speech(speech, transcript):
                if state == (tail.start_ms, self._languages.lang):
                    break  # The language is undecided.
                continue
            if gap := tail.find_gap(last):
                transcript.gaps.append(gap)
            self._add_sentences(transcript, *tail.close_sentences(last))
            if tail.words or not tail.get_pending_speech(last):
                break
        self.describe_tail(transcript)

    def describe_tail(self, transcript: Transcript) -> None:
        tail = self.tail
        transcript.lang = self._languages.lang if self._languages.is_known else ""
        if tail.open_words and transcript.closed and not tail.open_stable_count:
            tail.open_words[0].doubt = 1  # Its language was estimated together with the previous sentence's.
        transcript.open.extend(tail.open_words)
        transcript.stable_words, transcript.audio_ms = tail.open_stable_count, tail.end_ms

    def _add_sentences(self, transcript: Transcript, *sentences: Sentence) -> None:
        for sentence in sentences:
            if sentence.words:
                transcript.closed.add(words=sentence.words, lang=self._languages.lang)
                self._is_sentence_verified = False

    async def _transcribe_speech(self, speech: bytes, transcript: Transcript) -> bool:
        """Return whether a hypothesis was applied to the tail."""
        tail, languages = self.tail, self._languages
        end_ms = tail.start_ms + len(speech) // BYTES_PER_MS
        max_window_ms = language_selector.WINDOW_MS * (1 if tail.words else 2)
        window_start_ms = max(tail.find_sentence_start_ms(), end_ms - max_window_ms)
        speech_ms = tail.measure_speech_ms(window_start_ms, end_ms)
        utterance = self._build_utterance(speech, window_start_ms)
        hypothesis = await self._recognise_utterance(utterance)
        has_ended = self._is_input_paused or bool(tail.limit_ms) or tail.pause_ms >= PAUSE_AFTER_MARK_MS
        is_final = has_ended or end_ms - window_start_ms == max_window_ms
        can_decide = languages.can_decide(speech_ms, is_final)
        if hypothesis.language_probability is None:  # Detect it separately, once per sentence.
            is_settled = languages.is_known and not languages.rejected_lang
            is_doubtful = not is_settled or (can_decide and not self._is_sentence_verified)
        else:
            is_doubtful = languages.is_doubtful(hypothesis, speech_ms)
        if is_doubtful:
            if not can_decide and not is_final:
                return False
            lang = languages.rejected_lang or languages.lang
            if can_decide:
                samples = utterance.samples[utterance.language_start :]
                probabilities = await self._call_model(self._recogniser.detect_language, samples)
                lang, self._is_sentence_verified = languages.select_language(probabilities), True
            if lang != languages.lang:
                await self._change_language(lang, end_ms, transcript)
                return False
        await self._apply_hypothesis(hypothesis, utterance, speech)
        return True

    def _build_utterance(self, speech: bytes, window_start_ms: int) -> Utterance:
        tail, session = self.tail, self._session
        texts = [word.text for word in tail.words]
        # The recogniser's text has no leading space.
        stable = "".join(texts[tail.trimmed_count : tail.stable_count]).lstrip()
        hint = "".join(texts[tail.stable_count :])
        return Utterance(
            decode_pcm(speech),
            self._languages.lang,
            stable,
            hint if stable else hint.lstrip(),
            session.id,
            session.live,
            (tail.context + "".join(texts[: tail.trimmed_count])).lstrip(),
            self.terms,
            (window_start_ms - tail.start_ms) * SAMPLE_RATE // 1000,
        )

    async def _recognise_utterance(self, utterance: Utterance) -> Hypothesis:
        """Retry without the context if that may have suppressed the text, or been copied."""
        hypothesis = await self._call_model(self._recogniser.transcribe_utterance, utterance)
        new_words = hypothesis.words[len(split_words(utterance.stable)) :]
        is_copy = len(new_words) >= MIN_COPIED_WORDS and "".join(new_words[:-1]).strip() in utterance.context
        if utterance.context and (is_copy or not hypothesis.words):
            return await self._call_model(self._recogniser.transcribe_utterance, replace(utterance, context=""))
        return hypothesis

    async def _call_model[A, R](self, method: Callable[[A], Awaitable[R]], argument: A) -> R:
        return await self._watchdog.run_call(self._recogniser, lambda: method(argument), self._session.live)

    async def _change_language(self, lang: str, end_ms: int, transcript: Transcript) -> None:
        tail, languages = self.tail, self._languages
        self._add_sentences(transcript, tail.split_at(tail.find_sentence_start_ms()))
        if languages.is_allowed(lang):
            await self.prepare_language(lang)
            languages.lang, languages.is_known, languages.rejected_lang = lang, True, ""
            self._is_sentence_verified = True
            return
        # The speech after a pause may be in another language again.
        pause_ms = None if self._is_input_paused else tail.find_last_pause_ms((tail.start_ms + end_ms) // 2, end_ms)
        transcript.gaps.add(start_ms=tail.start_ms, end_ms=pause_ms or end_ms, reason="language", lang=lang)
        tail.split_at(pause_ms or end_ms)
        languages.rejected_lang = lang

    async def _apply_hypothesis(self, hypothesis: Hypothesis, utterance: Utterance, speech: bytes) -> None:
        tail = self.tail
        if not hypothesis.words:
            tail.apply_hypothesis([], speech)
            return
        self._languages.is_known = self._languages.has_words = True
        self._languages.rejected_lang = ""
        is_continuation = 0 < tail.trimmed_count < tail.stable_count
        has_space = tail.words[tail.trimmed_count].text[0] == " " if is_continuation else uses_spaces(utterance.lang)
        request = AlignRequest(
            lang=utterance.lang,
            words=[" " * has_space + hypothesis.words[0], *hypothesis.words[1:]],
            start_ms=tail.start_ms,
            end_ms=tail.start_ms + len(speech) // BYTES_PER_MS,
            attention=hypothesis.attention,
            live=self._session.live,
            row_words=hypothesis.row_words,
            pcm=b"" if hypothesis.attention else speech,
        )
        alignment = await self._bus.call_unary(subjects.ALIGNER, request, Alignment)
        for word, uncertainty in zip(alignment.words, hypothesis.uncertainties, strict=False):
            word.doubt = uncertainty
        tail.apply_hypothesis(alignment.words, speech, alignment.estimated, hypothesis.is_end_confident)
