import pytest

from livesub.asr.language_selector import LanguageSelector
from livesub.asr.recogniser import Hypothesis


@pytest.mark.parametrize(
    ("allowed_langs", "probabilities", "expected_lang"),
    [
        (["en"], {"en": 0.1, "it": 0.87}, "en"),  # An accent.
        (["en"], {"en": 0.01, "it": 0.9}, "it"),
        (["en", "it"], {"en": 0.1, "it": 0.87}, "it"),
        (["en", "de"], {"en": 0.01, "de": 0.3, "nl": 0.6}, "de"),
        (["en"], {}, "en"),
    ],
)
def test_unexpected_language_needs_more_evidence(allowed_langs, probabilities, expected_lang):
    assert LanguageSelector(allowed_langs, "en").select_language(probabilities) == expected_lang


def test_first_detection_needs_more_speech_than_a_change():
    assert not LanguageSelector(["auto"], "auto").can_decide(2500, is_final=False)
    assert LanguageSelector(["auto"], "de").can_decide(2500, is_final=False)
    assert not LanguageSelector(["auto"], "auto").can_decide(400, is_final=True)


def test_confident_transcription_outweighs_a_moderate_language_probability():
    selector = LanguageSelector(["en"], "en")
    selector.has_words = True
    assert not selector.is_doubtful(Hypothesis([], mean_log_prob=-0.1, language_probability=0.1), 1000)
    assert selector.is_doubtful(Hypothesis([], mean_log_prob=-0.9, language_probability=0.1), 1000)
