from hypothesis import given
from hypothesis import strategies as st

from livesub.mt_engine.placeholders import Placeholders
from livesub.text.words import split_words

WORDS = ["Zoë", "Łukasz", "Zoe", "£12.50", "₩3,000", "417", "🙂", "北京", "~7", "is", "and,", "(£5)"]


def test_amounts_and_unknown_characters_are_replaced():
    placeholders = Placeholders(split_words("Łukasz paid £417, or ₩9m, in 北京."), str.isascii)
    assert "".join(placeholders.words) == "Lukasz paid 431, or 445, in 459."
    restored = placeholders.restore_tokens([" Luk", "asz", " 4", "31", " 14", "31"])
    assert restored == [" ", "Łukasz", " ", "£417", " 14", "31"]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=8))
def test_a_copy_of_the_source_is_restored_exactly(words):
    source = split_words(" ".join(words))
    placeholders = Placeholders(source, str.isascii)
    assert len(placeholders.words) == len(source) and "".join(placeholders.words).isascii()
    assert "".join(placeholders.restore_tokens(placeholders.words)) == " ".join(words)
    assert placeholders.replace_originals(" ".join(words)) == "".join(placeholders.words)


def test_known_words_of_a_spaceless_script_stay_separate():
    words = split_words("票价是£40。")
    assert Placeholders(words, lambda _: True, replaces_amounts=False).words == words
