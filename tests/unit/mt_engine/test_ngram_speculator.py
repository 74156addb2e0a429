from hypothesis import given
from hypothesis import strategies as st

from livesub.mt_engine.ngram_speculator import MAX_HISTORY_TOKENS, MAX_PROPOSED_TOKENS, NgramSpeculator

TOKENS = st.lists(st.sampled_from([0, 10, 0xD800, 262_143]), max_size=20)  # 0xD800 is a surrogate code point.


def test_longest_matching_ngram_decides():
    speculator = NgramSpeculator()
    speculator.record_tokens([1, 2, 3, 9, 2, 4, 9, 2, 4])
    assert speculator.propose_tokens([], [1, 2], [])[0] == 3
    assert speculator.propose_tokens([], [7, 2], [])[0] == 4
    assert speculator.propose_tokens([], [7], []) == []


def test_name_is_copied_from_the_source():
    assert NgramSpeculator().propose_tokens([50, 51, 52], [1, 50], []) == [51, 52]


def test_improbable_successor_is_not_proposed():
    speculator = NgramSpeculator()
    speculator.record_tokens([token for successor in range(10, 20) for token in (1, successor)])
    assert speculator.propose_tokens([], [1], []) == []


def test_old_tokens_are_evicted():
    speculator = NgramSpeculator()
    speculator.record_tokens([1, 2, *[3] * MAX_HISTORY_TOKENS])
    assert speculator.propose_tokens([], [1], []) == []


@given(TOKENS, TOKENS, TOKENS, TOKENS)
def test_proposal_extends_the_hint_by_a_few_known_tokens(history, source, target, hint):
    speculator = NgramSpeculator()
    speculator.record_tokens(history)
    proposal = speculator.propose_tokens(source, target, hint)
    assert proposal[: len(hint)] == hint
    assert len(proposal) <= len(hint) + MAX_PROPOSED_TOKENS
    assert set(proposal[len(hint) :]) <= {*history, *source}
