import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from livesub.text.words import ends_sentence, is_spaceless, split_words

MIXED_SCRIPT_TEXT = st.text(st.sampled_from(list('ab Z3.,!?"()«»「」。，你好かーน้\u0301\n\t\u00a0')) | st.characters())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", []),
        (" \n", []),
        ("Hello,  big\nworld. ", ["Hello,", " big", " world."]),
        ("\tthe U.S. (3.5%) isn't", [" the", " U.S.", " (3.5%)", " isn't"]),
        ("他说：“你好。”再见", ["他", "说：", "“你", "好。”", "再", "见"]),
        ('他说"好"了', ["他", "说", '"好"', "了"]),
        ("用GPT-4，BERT和3.5版", ["用", "GPT-4，", "BERT", "和", "3.5", "版"]),
        ("「コーヒー」です。", ["「コ", "ー", "ヒ", "ー」", "で", "す。"]),
        ("か\u3099き", ["か\u3099", "き"]),
        ("ที่นี่ ดี", ["ที่", "นี่", " ดี"]),
        ("안녕 하세요", ["안녕", " 하세요"]),
        ("Il dit « oui ! » hier", ["Il", " dit", " « oui ! »", " hier"]),
        ("col·lecció", ["col·lecció"]),
    ],
)
def test_split_words(text, words):
    assert split_words(text) == words


@settings(derandomize=True, deadline=None, max_examples=200)
@given(MIXED_SCRIPT_TEXT)
def test_words_concatenate_to_the_collapsed_text(text):
    words = split_words(text)
    leading_space = " " if text.strip() and text[0].isspace() else ""
    assert "".join(words) == leading_space + " ".join(text.split())
    assert all(word and not word.endswith(" ") for word in words)
    assert split_words("".join(words)) == words


def test_is_spaceless():
    assert all(map(is_spaceless, "你かカーก。，𠮷"))
    assert not any(map(is_spaceless, ["", *"a3. é한я·’"]))


@pytest.mark.parametrize(
    ("word", "next_word"),
    [
        (" done.", " Then"),
        ("done.", None),
        (" what?!", " 3"),
        (' go."', ' "Why'),
        (" gut.“", " Er"),
        (" oui ! »", " Il"),
        (" (here).", None),
        ("好。”", "再"),
        ("好.", None),
        (" لماذا؟", None),
        (" है।", " वह"),
        (" 3.5.", " Next"),
        (" 2020.", " April"),
        (" no.", " We"),
        (" ms.", " That"),
        (" isn't.", " So"),
        (" etc.", " Then"),
        (" U.S.?", None),
    ],
)
def test_sentence_end_is_detected(word, next_word):
    assert ends_sentence(word, next_word)


@pytest.mark.parametrize(
    ("word", "next_word"),
    [
        *((word, " Lee") for word in ["", "word", "so,", " Dr.", "(Mr.", "e.g.", " U.S.", "z.B.", "Ph.D."]),
        *((word, None) for word in [" J.", "É.", "3.5", "well...", "well…", "好……", " etc.", "non-U.S."]),
        (" done.", " and"),
        (' why?"', " (she"),
        (" No.", " 5"),
        (" 3.", " Oktober"),
    ],
)
def test_non_terminal_word_does_not_end_sentence(word, next_word):
    assert not ends_sentence(word, next_word)
