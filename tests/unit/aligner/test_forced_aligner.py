from hypothesis import given
from hypothesis import strategies as st

from livesub.aligner.forced_aligner import AlignedWord, assign_word_times, normalize_word
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import AlignRequest


def compute_spans(words, aligned_words):
    timed_words = assign_word_times(AlignRequest(words=words, start_ms=1000, end_ms=3000), aligned_words)
    assert [word.text for word in timed_words] == words
    return [(word.start_ms, word.end_ms) for word in timed_words]


def test_normalised_words_map_to_the_original_words():
    words = split_words("— state-of-the-art — it’s 3.5%")
    aligned = [AlignedWord("stateoftheart", 80, 800), AlignedWord("its", 960, 1040), AlignedWord("35", 1200, 2400)]
    assert compute_spans(words, aligned) == [(1000, 1000), (1080, 1800), (1800, 1800), (1960, 2040), (2200, 3000)]
    aligned = [AlignedWord("今日", 0, 400), AlignedWord("は", 480, 560)]
    assert compute_spans(split_words("今日は。"), aligned) == [(1000, 1200), (1200, 1400), (1480, 1560)]


@given(st.text("ab3 -.%'’—好は㍿é\u0301"), st.data())
def test_times_are_monotonic_and_within_the_audio_for_any_alignment(text, data):
    any_time = st.integers(0, 400_000) | st.integers(0, 2000)
    aligned = data.draw(st.lists(st.builds(AlignedWord, st.text(max_size=4), any_time, any_time)))
    times = [1000, *(time for span in compute_spans(split_words(text), aligned) for time in span), 3000]
    assert times == sorted(times)


@given(st.text("ab3 -.%'’—好は"), st.data())
def test_valid_times_are_preserved(text, data):
    words = split_words(text)
    indices = [index for index, word in enumerate(words) if normalize_word(word)]
    times = sorted(data.draw(st.lists(st.integers(0, 2000), min_size=2 * len(indices), max_size=2 * len(indices))))
    aligned = [AlignedWord(normalize_word(words[index]), *times[2 * i : 2 * i + 2]) for i, index in enumerate(indices)]
    spans = compute_spans(words, aligned)
    assert [time - 1000 for index in indices for time in spans[index]] == times
