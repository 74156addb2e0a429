import pickle

from hypothesis import given
from hypothesis import strategies as st

from livesub.models.decoding.decoding_state import DecodingState

STOP = 0
TOKENS = st.lists(st.integers(1, 5), max_size=12)


def predict_by_hash(tokens):
    return hash(tuple(tokens)) % 11 % 6


def run_decoding(state, predict_token=predict_by_hash):
    """Return the number of passes."""
    cache, pass_count = [], 0
    while not state.finished:
        cache = cache[: state.cached_length] + state.prepare_next_pass()
        ends = range(len(cache) - state.logit_row_count + 1, len(cache) + 1)
        assert [set(row) for row in state.build_seen_tokens()] == [set(cache[:end]) for end in ends]
        state.accept_tokens([predict_token(cache[:end]) for end in ends], [0.0] * len(ends), None)
        pass_count += 1
    return pass_count


@given(TOKENS.filter(bool), TOKENS, st.integers(0, 12), st.integers(1, 15), st.none() | TOKENS)
def test_any_speculation_gives_the_output_of_greedy_decoding(prompt, noise, correct_count, max_new_tokens, proposal):
    expected = []
    while len(expected) < max_new_tokens and (token := predict_by_hash(prompt + expected)) != STOP:
        expected.append(token)
    hint = expected[:correct_count] + noise + expected[correct_count + 1 :]
    state = DecodingState(prompt, max_new_tokens, frozenset([STOP]), hint)
    if proposal is not None:
        state.propose_tokens = lambda _output, remainder: remainder[:2] + proposal
    run_decoding(state)
    assert state.output == expected


def test_a_correct_hint_takes_one_pass_and_one_changed_token_takes_three():
    def predict_length(tokens):
        return len(tokens) % 20

    correct = list(range(1, 20))
    assert run_decoding(DecodingState([7], 30, frozenset([STOP]), correct), predict_length) == 1
    assert (
        run_decoding(DecodingState([7], 30, frozenset([STOP]), [*correct[:5], 99, *correct[6:]]), predict_length) == 3
    )


def test_forced_tokens_override_the_predictions():
    state = DecodingState([1], 5, frozenset([STOP]), [4, 4, 4], forced_count=2)
    run_decoding(state, lambda tokens: STOP)
    assert state.output == [4, 4]


def test_a_state_is_pickled_without_its_callback():
    state = DecodingState([1], 5, frozenset(), [4], propose_tokens=lambda _output, _remainder: [2])
    assert pickle.loads(pickle.dumps(state)).prepare_next_pass() == [1, 4]
