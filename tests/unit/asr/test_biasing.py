import numpy as np
import pytest

from livesub.asr.biasing import MAX_PROMPT_TERMS, transcribe_with_biasing
from livesub.asr.recogniser import Hypothesis, Utterance
from livesub.text.words import split_words


async def run_biasing(unbiased_text, biased_text, terms, stable="", uncertainty=0.5):
    """Return the final text and the prompted terms, for a recogniser that outputs `biased_text` if given terms."""
    prompted_terms = []

    async def transcribe_utterance(utterance):
        prompted_terms.extend(utterance.terms)
        words = split_words(biased_text if utterance.terms else unbiased_text)
        return Hypothesis(words, row_words=[*range(len(words) + 1)], uncertainties=[uncertainty] * len(words))

    utterance = Utterance(np.zeros(32_000, np.float32), "en", stable, terms=terms)
    result = await transcribe_with_biasing(utterance, transcribe_utterance)
    assert len(result.uncertainties) == len(result.words) == result.row_words[-1]
    assert result.row_words == sorted(result.row_words)
    assert len(result.row_words) == len(split_words(unbiased_text)) + 1
    return "".join(result.words), prompted_terms


@pytest.mark.parametrize(
    ("unbiased_text", "biased_text", "term", "expected"),
    [
        ("I met Zoey Miller.", "Eye met, Zoë Müller,", "Zoë Müller", "I met Zoë Müller."),
        ('on "cuber netties" now', "on Kubernetes now", "Kubernetes", 'on "Kubernetes" now'),
        ("the bluefin team", "the Blue Finn team", "Blue Finn", "the Blue Finn team"),
        ("我是章小明。", "我是张小明", "张小明", "我是张小明。"),
        ("I met Miller", "Müller, Müller, I met Miller", "Müller", "I met Miller"),
        ("I met Miller today", "Müller met Miller Müller", "Müller", "I met Miller today"),
        ("two models", "two model", "model", "two models"),
    ],
)
async def test_only_respelled_words_are_taken_from_the_second_pass(unbiased_text, biased_text, term, expected):
    assert (await run_biasing(unbiased_text, biased_text, [term]))[0] == expected


async def test_only_terms_similar_to_an_uncertain_unstable_word_are_prompted():
    terms = [*(f"Miller{index}" for index in range(5000)), "Muller"]
    _, prompted_terms = await run_biasing("I met Miller", "", [*terms, "Tokyo"])
    assert len(prompted_terms) == MAX_PROMPT_TERMS
    assert "Tokyo" not in prompted_terms
    assert await run_biasing("a good day", "Muller", terms) == ("a good day", [])
    assert await run_biasing("", "Muller", terms) == ("", [])
    assert await run_biasing("Miller", "Muller", terms) == ("Miller", [])
    assert await run_biasing("by Miller", "by Muller", terms, uncertainty=0) == ("by Miller", [])
    assert (await run_biasing("Miller spoke", "Muller spoke", ["Muller"], stable="Miller"))[0] == "Miller spoke"
