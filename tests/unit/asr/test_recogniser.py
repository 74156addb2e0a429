import pytest

from livesub.asr.recogniser import build_words, compute_uncertainties, map_tokens_to_words


def test_repetition_is_truncated_and_stable_words_are_unchanged():
    assert "".join(build_words("We say", " thank you" * 9)) == "We say thank you"
    assert "".join(build_words("the model", "s work")) == "the model work"
    assert build_words("", " ...") == []


def test_tokens_map_to_word_indices():
    assert map_tokens_to_words([" Hel", "lo", ",", " ", "you", ""], ["Hello,", " you"]) == [0, 0, 0, 1, 1, 2]


def test_uncertainty_excludes_punctuation():
    uncertainties = compute_uncertainties([" Hel", "lo", ",", " you"], [-0.5, -0.5, -9, 0], ["Hello,", " you"])
    assert uncertainties == pytest.approx([0.632, 0], abs=1e-3)


def test_repetition_that_fits_the_audio_is_the_speakers():
    text = "They sang we won, we won, we won, we won, we won all night."
    assert "".join(build_words("", text, 5 * 16_000)) == text
    assert "".join(build_words("", text, 16_000)) == "They sang we won,"


def test_loop_inside_a_word_is_truncated():
    assert "".join(build_words("", "A state-of-of-of-of-of-of model, 1,000,000,000,000", 99_000)) == (
        "A state-of-of model, 1,000,000,000,000"
    )
