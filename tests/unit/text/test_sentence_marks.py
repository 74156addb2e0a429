"""Sentence ends and captioners' marks in timed text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from livesub.gateway.sessions.chunking import WordChunker
from livesub.text.numbers import find_omitted_numbers
from livesub.text.speech_marks import split_marks
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Word


def build_words(text):
    return [Word(text=word, start_ms=300 * at, end_ms=300 * at + 300) for at, word in enumerate(split_words(text))]


@pytest.mark.parametrize(
    "text",
    [
        "the train is late.| we will wait.| is that all right?| ask mr. reed.",
        "THE TRAIN IS LATE.| MRS. REED AND PROF. KIM WAIT.| SO DO WE.",
        "Prices rose.| iPads sold out.| Why?| eBooks did not.",
        "Take vitamin C.| Doctors agree.| So do I.| They said that J. Smith and John F. Kennedy did.",
        "I thought that...| Never mind.| It was... a mistake.",
        '"Is it?" she asked, at 5 p.m. on Monday.| The Dept. of Energy agreed.',
        "[THUNDER]| (whispers)| Stay here.| (phone rings)| It is late (very late) now.",
        "Welcome back| >> HOST: Thank you.| >> [LAUGHTER]| - Ready?| - Yes.",
        "♪ Row your boat ♪| ♪ ♪| ♪ Gently down the stream ♪| That was all| ♪ Merrily ♪",
        "The menu said 寿司と天ぷら in gold.| She wrote สวัสดี twice.",
    ],
)
def test_sentences_end_at_the_bars_and_their_text_is_unchanged(text):
    chunker = WordChunker(850, "en")
    transcripts = [*chunker.push_words(build_words(text.replace("|", ""))), chunker.finish_input()]
    sentences = [sentence.words for transcript in transcripts for sentence in transcript.closed]
    assert "|".join("".join(word.text for word in words) for words in sentences).strip() == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (">> DR. LEE: Sit down.", (">> DR. LEE: ", "Sit down.", "")),
        ("[dog barks]", ("[", "dog barks", "]")),
        ("- (sighs)", ("- (", "sighs", ")")),
        ("♪ La la ♪", ("♪ ", "La la", " ♪")),
        ("-5 degrees is cold.", ("", "-5 degrees is cold.", "")),
        ("Note: it is (very) cold.", ("", "Note: it is (very) cold.", "")),
    ],
)
def test_marks_are_separated_from_speech(text, expected):
    prefix, words, suffix, _ = split_marks(build_words(text))
    assert (prefix, "".join(word.text for word in words), suffix) == expected


@given(st.text("ab A:>-[]()♪.", max_size=20))
def test_marks_and_speech_concatenate_to_the_sentence(text):
    prefix, words, suffix, _ = split_marks(original := build_words(text.strip()))
    assert prefix + "".join(word.text for word in words) + suffix == "".join(word.text for word in original)


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("It sold for £3m in 2019.", "Es wurde 2019 verkauft.", ["£3m"]),
        ("About 1,500 came, 45% more.", "Etwa 1 500 kamen.", ["45%"]),
        ("In 1984 they won 3-1, by 2½ points.", "Sie gewannen mit 2½ Punkten.", ["1984", "3-1"]),
        ("It has 3 doors and opens at 2.", "Es hat drei Türen und öffnet um 14 Uhr.", []),
        ("It has 540 billion weights.", "它有5400亿个权重。", []),
        ("It is 25 million.", "是两千五百万。", []),
    ],
)
def test_omitted_numbers_exclude_conversions(source, translation, expected):
    assert find_omitted_numbers(source, translation) == expected
