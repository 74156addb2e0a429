import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from livesub.messages.attention_slices import pack_attention
from livesub.policy.rules.alignatt import AlignAtt
from livesub.policy.rules.alignatt4llm import AlignAtt4Llm, find_peak_columns
from livesub.policy.rules.boundaries import round_down_to_word
from livesub.policy.rules.draft_view import DraftView
from livesub.policy.rules.factory import create_rule
from livesub.policy.rules.open_sentence import OpenSentence
from livesub.text.repetition import find_repetition_start
from livesub.text.words import normalize_continuation, split_words
from livesub.v1.messages_pb2 import Draft, DraftToken, Word

SOURCE = split_words("one two three four five six seven eight")


def build_draft(texts, attention, punctuation_columns=(), **fields):
    return Draft(
        tokens=[DraftToken(id=index, text=text) for index, text in enumerate(texts)],
        attention=pack_attention(attention),
        column_words=range(len(SOURCE)),
        column_is_punctuation=[column in punctuation_columns for column in range(len(SOURCE))],
        **{"end": Draft.STOP_TOKEN, **fields},
    )


def build_attention(*source_indices):
    """Return one head's one-hot rows."""
    return np.eye(len(SOURCE), dtype=np.float32)[list(source_indices), None]


def apply_rule(rule, draft, sentence=None):
    """Return the committed text and the stop reason, or None if there is no decision yet."""
    sentence = sentence or OpenSentence()
    view = DraftView.from_draft(draft, SOURCE, sentence.previous_text)
    decision = sentence.evaluate_draft(create_rule(rule, "low") if isinstance(rule, str) else rule, view)
    return decision and (sentence.apply_decision(decision, draft, view), decision.reason)


def test_alignatt_stops_at_the_frontier_where_the_paper_rule_does_not():
    draft = build_draft(["eins", " zwei", " acht", " drei", " vier"], build_attention(0, 1, 7, 2, 3))
    assert apply_rule("alignatt", draft) == ("eins zwei", "frontier")
    assert apply_rule("paper", draft) == ("eins zwei acht drei", "end of draft")


def test_low_probability_defers_a_token_only_near_the_frontier():
    for source_index, expected in [(5, ("eins", "doubt")), (1, ("eins zwei", "frontier"))]:
        draft = build_draft(["eins", " zwei", " acht"], build_attention(0, source_index, 7))
        draft.tokens[1].log_prob = -9
        assert apply_rule("alignatt", draft) == expected


def test_generated_ellipsis_is_not_committed():
    draft = build_draft(["eins", " zwei", "...", " und"], build_attention(0, 1, 1, 1))
    assert apply_rule("alignatt", draft) == ("eins zwei", "end of draft")


def test_word_is_deferred_if_its_second_token_attends_to_the_frontier():
    draft = build_draft(["eins", " Sprach", "modell", " x"], build_attention(0, 1, 7, 2))
    assert apply_rule("alignatt", draft) == ("eins", "frontier")


def test_own_query_offsets_attention_by_one_row():
    draft = build_draft(["eins", " zwei", " acht"], build_attention(7, 0, 1, 7), own_query=True)
    assert apply_rule("alignatt", draft) == ("eins zwei", "frontier")


def test_paper_rule_applies_frontier_and_mass_thresholds():
    texts, attention = ["a", " b", " c", " d"], build_attention(0, 0, 7, 7)
    assert apply_rule("paper", build_draft(texts, attention, punctuation_columns=[2, 4])) == ("a b", "frontier")
    assert apply_rule(AlignAtt4Llm(margin=-1), build_draft(texts, attention)) == ("a b", "frontier")
    assert apply_rule(AlignAtt4Llm(min_accessible_mass=0.5), build_draft(texts, attention / 10)) == ("", "provenance")
    assert apply_rule(AlignAtt4Llm(min_peak_mass=0.5), build_draft(texts, attention / 10)) == ("", "weak peak")


@pytest.mark.parametrize("seed", range(5))
def test_peak_columns_match_direct_standardisation_and_median_filter(seed):
    attention = np.random.default_rng(seed).random((9, 4, 12), np.float32)
    for index, peak in enumerate(find_peak_columns(attention)):
        rows = attention[: index + 1].astype(float)
        scores = (rows[-1] - rows.mean(0)) / np.maximum(rows.std(0), 1e-6)
        smoothed = [np.median(scores[:, np.clip(range(c - 3, c + 4), 0, 11)], 1).mean() for c in range(12)]
        assert smoothed[peak] == pytest.approx(max(smoothed))


@pytest.mark.parametrize(("word_count", "expected"), [(0, "a bb c"), (1, "a bb"), (2, "a"), (9, "")])
def test_hold_counts_words_not_tokens(word_count, expected):
    assert apply_rule(f"hold:{word_count}", build_draft(["a", " b", "b", " c"], [])) == (expected, "hold")


def test_local_agreement_commits_the_common_prefix_of_two_drafts():
    sentence = OpenSentence()
    assert apply_rule("agreement", build_draft(["a", " b", " c"], []), sentence) == ("", "disagreement")
    assert apply_rule("agreement", build_draft(["a", " b", " d", " e"], []), sentence) == ("a b", "disagreement")
    assert apply_rule("agreement", build_draft([" d", " e", " f"], []), sentence) == (" d e", "disagreement")


def test_source_ends_before_the_first_unstable_low_confidence_word():
    def count_selected(rule, uncertainties, stable_count):
        return len(rule.select_source_words([Word(doubt=value) for value in uncertainties], stable_count))

    assert count_selected(AlignAtt(), [0.9, 0.5, 0.7, 0], stable_count=1) == 2
    assert count_selected(AlignAtt(), [0, 0.5, 0.5], stable_count=0) == 2
    assert count_selected(AlignAtt4Llm(), [0.9, 0.9], stable_count=0) == 2


@pytest.mark.parametrize(
    ("texts", "token_count", "expected"),
    [
        (["语", "言", "模"], 2, 2),
        (["语", "", "", "言"], 2, 1),
        (["语", "，", "言"], 1, 0),
        (["用", "GP", "T", "做"], 2, 1),
        (["Hallo", ",", " Welt"], 2, 2),
        (["ein", " ", "öl"], 2, 1),
    ],
)
def test_token_count_is_rounded_down_to_a_word_boundary(texts, token_count, expected):
    assert round_down_to_word(texts, token_count) == expected


@given(
    st.lists(st.sampled_from([" a", " b", "c", "", "语", ",", " d"]), min_size=1, max_size=10),
    st.integers(0, 1000),
    st.sampled_from(["alignatt", "paper"]),
    st.booleans(),
)
def test_decision_is_independent_of_later_tokens(texts, seed, policy, own_query):
    rows = np.random.default_rng(seed).dirichlet([0.2] * len(SOURCE), (len(texts) + 1, 2)).astype(np.float32)
    outcomes = set()
    for count in range(1, len(rows) + 1):
        sentence, end = OpenSentence(), Draft.STOP_TOKEN if count == len(rows) else Draft.GROWING
        draft = build_draft(texts[:count], rows[:count], [1, 2], own_query=own_query, end=end)
        if result := apply_rule(policy, draft, sentence):
            outcomes.add((result, tuple(sentence.hint), sentence.previous_text))
    assert len(outcomes) == 1


@pytest.mark.parametrize(
    ("committed", "text", "expected"),
    [
        ("", " Hallo", "Hallo"),
        ("ein", "e Kunst", " Kunst"),
        ("ein", "e, die", ", die"),
        ("Sprach", "modelle sind", " modelle sind"),
        ("KI", "-Modelle", " Modelle"),
        ("Welt", ", die", ", die"),
        ("im Jahr 20", "24", " 24"),
        ("语", "言", "言"),
    ],
)
def test_committed_word_is_never_extended(committed, text, expected):
    assert normalize_continuation(committed, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("very very very good", None), ("go no no no no", 2), ("x a b a b, A b", 3), ("a b c a b c", None)],
)
def test_repetition_start_is_the_second_copy(text, expected):
    assert find_repetition_start(split_words(text), repeat_count=3) == expected


@given(st.integers(0, 2**16), st.integers(0, 7), st.sampled_from([0, 4]))
def test_skipped_draft_could_not_have_been_committed(seed, max_source_index, margin):
    attention = np.random.default_rng(seed).random((3, 1, len(SOURCE)), np.float32)
    view = DraftView.from_draft(build_draft(["a", " b", " c"], attention), SOURCE, "", max_source_index)
    rule = AlignAtt(margin)
    assert rule.can_commit(len(SOURCE), max_source_index) or rule.find_stop_point(view).token_index == 0
