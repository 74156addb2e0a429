import numpy as np
import pytest

from livesub.messages.attention_slices import pack_attention
from livesub.policy.rules.baselines import HoldN
from livesub.policy.rules.draft_view import DraftView
from livesub.policy.rules.open_sentence import OpenSentence
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Draft, DraftToken


def evaluate_last_draft(source, text, accepted="", source_attention=1.0, is_truncated=False):
    words, texts = split_words(source), split_words(" " + text)
    draft = Draft(
        tokens=[DraftToken(text=token) for token in texts],
        attention=pack_attention(np.full((len(texts), 1, len(words)), source_attention / len(words), np.float32)),
        column_words=range(len(words)),
        min_source_attention=0.2,
    )
    sentence, view = OpenSentence(accepted), DraftView.from_draft(draft, words)
    sentence.apply_decision(decision := sentence.evaluate_final_draft(view, is_truncated), draft, view)
    return sentence.accepted, decision.reason


@pytest.mark.parametrize(
    ("source", "accepted", "text", "expected_text"),
    [
        ("Run, run, run, run, run to me.", "", "Lauf, lauf, lauf, lauf, lauf zu mir.", None),
        ("Small, tiny, little, wee things fit.", "", "Klein, klein, klein, klein passt.", None),
        ("Dial nine nine nine now.", "", "Wähle neun neun neun neun neun jetzt.", "Wähle neun neun neun jetzt."),
        ("Dial nine nine nine now.", "Wähle neun neun neun", "neun neun jetzt.", "Wähle neun neun neun jetzt."),
        ("It is for us today.", "", "Es ist für uns für uns für uns für uns heute.", "Es ist für uns für uns heute."),
    ],
)
def test_only_the_models_own_repetitions_are_removed(source, accepted, text, expected_text):
    assert evaluate_last_draft(source, text, accepted) == (expected_text or text, "sentence end")


def test_an_invented_clause_is_a_fault_even_if_the_rest_attends_to_the_source():
    attention = np.float32([0.1] * 6 + [0.9] * 6).reshape(-1, 1, 1)
    view = DraftView([" Wort"] * 12, [0] * 12, attention, np.zeros(1, int), np.zeros(1, bool), ["A"], "", 0, True, 0.2)
    assert OpenSentence().evaluate_final_draft(view, is_truncated=False).reason == "no source"


def test_faulty_drafts_are_committed_only_up_to_the_fault():
    source = "The new hall opens in the spring."
    assert evaluate_last_draft(source, "Der Saal-Saal-Saal-Saal-Saal öffnet.") == ("Der", "loop")
    assert evaluate_last_draft(source, "Der Saal" + " ist da" * 9, is_truncated=True) == ("Der Saal ist da", "loop")
    assert evaluate_last_draft(source, "The new hall opens in the Frühling.") == ("", "copy")
    assert evaluate_last_draft(source, "Das Hotel ist sauber.", source_attention=0.1) == ("", "no source")


@pytest.mark.parametrize(("source_attention", "expected"), [(0.1, (0, "no source")), (0.5, (1, "hold"))])
def test_a_single_word_that_attends_to_no_source_waits(source_attention, expected):
    draft = Draft(
        tokens=[DraftToken(text=" Der"), DraftToken(text=" deutsche")],
        attention=pack_attention(np.full((2, 1, 2), source_attention / 2, np.float32)),
        column_words=[0, 1],
        end=Draft.STOP_TOKEN,
        min_source_attention=0.2,
    )
    decision = OpenSentence().evaluate_draft(HoldN(1), DraftView.from_draft(draft, ["A", " knee"]))
    assert (decision.committed_count, decision.reason) == expected
