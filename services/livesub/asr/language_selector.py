"""Decides which language is being spoken. No I/O and no models."""

from collections.abc import Mapping, Sequence

from livesub.asr.recogniser import Hypothesis
from livesub.text.languages import AUTO

WINDOW_MS = 2500  # The most recent audio of a sentence, from which its language is estimated.
MIN_DOUBT_MS = 300
MIN_FIRST_DECISION_MS, MIN_DECISION_MS, MIN_FINAL_DECISION_MS = 3000, 2000, 800
# A language is in doubt below the first probability, or below the second if its transcription is improbable.
MIN_PROBABILITY, MIN_PROBABILITY_IF_UNCERTAIN, MIN_MEAN_LOG_PROB = 0.08, 0.3, -0.45
MIN_INITIAL_PROBABILITY = 0.5  # Before the first words, and after speech in a language that is not allowed.
# An accent makes Whisper favour the speaker's native language, so another must be this many times as probable. The
# second is for a language that the session names or has just rejected.
CHANGE_ODDS, EXPECTED_CHANGE_ODDS = 20, 3


class LanguageSelector:
    def __init__(self, allowed_langs: Sequence[str], initial_lang: str) -> None:
        self._allowed_langs = allowed_langs
        self.lang = "en" if initial_lang == AUTO else initial_lang  # The one to recognise, which is always allowed.
        self.is_known = initial_lang != AUTO
        self.has_words = False
        self.rejected_lang = ""  # Of the latest speech, if it is not allowed.

    def is_allowed(self, lang: str) -> bool:
        return lang in self._allowed_langs or AUTO in self._allowed_langs

    def can_decide(self, speech_ms: int, is_final: bool) -> bool:
        """Whether `speech_ms` suffice for a change of language. `is_final`: no more speech can be added."""
        if is_final:
            return speech_ms >= MIN_FINAL_DECISION_MS
        return speech_ms >= (MIN_DECISION_MS if self.is_known else MIN_FIRST_DECISION_MS)

    def is_doubtful(self, hypothesis: Hypothesis, speech_ms: int) -> bool:
        probability = hypothesis.language_probability or 0
        if self.rejected_lang or not self.has_words:
            return probability < MIN_INITIAL_PROBABILITY
        if speech_ms < MIN_DOUBT_MS:
            return False
        is_uncertain = hypothesis.mean_log_prob < MIN_MEAN_LOG_PROB
        return probability < (MIN_PROBABILITY_IF_UNCERTAIN if is_uncertain else MIN_PROBABILITY)

    def select_language(self, probabilities: Mapping[str, float]) -> str:
        def apply_prior(lang: str) -> float:
            is_expected = lang in (*self._allowed_langs, self.rejected_lang) or not self.is_known
            odds = 1 if lang == self.lang else EXPECTED_CHANGE_ODDS if is_expected else CHANGE_ODDS
            return probabilities.get(lang, 0) / odds

        return max([self.lang, *probabilities], key=apply_prior)
