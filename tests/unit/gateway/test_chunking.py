from hypothesis import given
from hypothesis import strategies as st

from livesub.gateway.sessions.chunking import AudioChunker, WordChunker
from livesub.text.sentences import MAX_SENTENCE_WORDS
from livesub.v1.messages_pb2 import Word


def chunk_audio(messages):
    chunker = AudioChunker(100)
    return [*(chunk for pcm in messages for chunk in chunker.push_audio(pcm)), chunker.finish_input()]


def chunk_words(words):
    chunker = WordChunker(850, "en")
    return [*chunker.push_words(words), chunker.finish_input()]


def list_closed_words(transcript):
    return [word for sentence in transcript.closed for word in sentence.words]


@given(st.lists(st.binary(max_size=9000), max_size=8))
def test_audio_chunks_are_independent_of_message_boundaries(messages):
    pcm = b"".join(messages)
    assert chunk_audio(messages) == chunk_audio([pcm])
    assert b"".join(chunk.pcm for chunk in chunk_audio(messages)) == pcm[: len(pcm) // 2 * 2]


@given(st.lists(st.tuples(st.sampled_from(["a", "B", "c.", "Dr.", "d,"]), st.integers(0, 3000), st.integers(0, 900))))
def test_words_are_emitted_in_order_and_not_before_their_end_time(rows):
    words, end_ms = [], 0
    for text, pause_ms, duration_ms in rows:
        end_ms += pause_ms + duration_ms
        words.append(Word(text=" " + text, start_ms=end_ms - duration_ms, end_ms=end_ms))
    transcripts = chunk_words(words)
    assert [word for transcript in transcripts for word in list_closed_words(transcript)] == words
    assert [transcript.seq for transcript in transcripts] == list(range(1, len(transcripts) + 1))
    times = [transcript.audio_ms for transcript in transcripts]
    assert times == sorted(times)
    for transcript in transcripts:
        assert all(word.end_ms <= transcript.audio_ms for word in [*transcript.open, *list_closed_words(transcript)])


def test_sentence_length_is_limited_and_a_long_gap_adds_no_transcripts():
    transcripts = chunk_words([Word(text="word", start_ms=time, end_ms=time) for time in [*range(500), 10**11]])
    assert len(transcripts) < 5
    sentences = [sentence for transcript in transcripts for sentence in transcript.closed]
    assert max(len(sentence.words) for sentence in sentences) == MAX_SENTENCE_WORDS
