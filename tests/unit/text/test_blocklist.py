"""Blocklist parsing and masking, within a text and across commits."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from livesub.errors import UsageError
from livesub.text import blocklist
from livesub.text.blocklist import Blocklist, read_blocklist
from livesub.text.words import split_words

ENTRIES = ["darn*", "heck", "blue moon", "moon cake shop", "old fish*", "Straße", "café", "笨蛋", "a$$", "f***"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Heck, check the heckler.", "****, check the heckler."),
        ("DARNED undarned darn's", "****** undarned ****'s"),
        ("a Blue  moon, a blue-moon, blue. Moon", "a ****  ****, a ****-****, blue. Moon"),
        ("blue moon cake shop", "**** **** **** ****"),
        ("old fishes, old fis", "*** ******, old fis"),
        ("STRASSE cafe\u0301 cafe", "******* ***** cafe"),
        ("\uff48\uff45\uff43\uff4b he\u00adck", "**** *****"),
        ("你是笨蛋吗，heck啊", "你是**吗，****啊"),
        ("a$$ a f*** fine", "*** a **** fine"),
    ],
)
def test_only_whole_words_and_phrases_are_masked(text, expected):
    assert Blocklist(ENTRIES).mask_text(text) == expected


@pytest.mark.parametrize(
    ("text", "pending_text"),
    [
        ("what the heck", ""),
        ("once in a blue", " blue"),
        ('it is "blue', ' "blue'),
        ("so blue moon", " blue moon"),
        ("so blue sky", ""),
        ("so blue.", ""),
        ("你是「笨", "「笨"),
    ],
)
def test_only_partial_phrase_matches_stay_pending(text, pending_text):
    masker = Blocklist(ENTRIES)
    assert text[masker.get_committable_length(text, final=False) :] == pending_text
    assert masker.get_committable_length(text, final=True) == len(text)


FRAGMENTS = [" blue", " Moon", " cake", " shop", " old", " fishy", " darn", "-moon", ",", " (", "笨", "蛋", " a", "$"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.lists(st.booleans(), min_size=14, max_size=14))
def test_masking_is_independent_of_commit_boundaries(fragments, commit_flags):
    masker, words = Blocklist(ENTRIES), split_words("".join(fragments))
    committed_text = pending_text = ""
    for word, should_commit in zip(words, commit_flags, strict=False):
        pending_text += word
        if should_commit:
            committable_length = masker.get_committable_length(pending_text, final=False)
            committed_text += masker.mask_text(pending_text[:committable_length])
            pending_text = pending_text[committable_length:]
    assert committed_text + masker.mask_text(pending_text) == masker.mask_text("".join(words))


@pytest.mark.parametrize(
    "text",
    [
        'sep=;\r\n# mild, or not\r\nheck;;\r\n\r\n"blue  moon"\t\ndarn*,\r笨蛋\n傻瓜',
        "heck, blue moon; darn*\t笨蛋、傻瓜",
        "\ufeff# Evening news\nBlocked words\nheck\nblue moon\ndarn*\n笨蛋\n傻瓜",
        "heck\n\nblue moon\n\ndarn*\n\n笨蛋\n\n傻瓜",
        "heck\n\n# strong\nblue moon\ndarn*\n笨蛋\n傻瓜",
    ],
)
def test_typed_and_spreadsheet_lists_parse_equally(text):
    assert read_blocklist(text) == ["heck", "blue moon", "darn*", "笨蛋", "傻瓜"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ok\n*", "line 2: '\\*' has a misplaced"),
        ("*heck*", "misplaced"),
        ("---", "contains no word"),
        ("a\x1bb", "control character"),
        ("heck\ndarn - rude", "line 2: .*would never match"),
        ("darn: rude", "contains ':'"),
        *((entry, "would never match") for entry in ("_darn_", "/darn/i", "darn.*", "^darn$", "%darn%")),
        ("darn/heck", "contains '/'"),
        ("darn [mild]", "would never match"),
        ('["darn", "heck"]', "looks like JSON"),
        ('Evening news\n""\nheck\ndarn', "line 1: 'Evening news' looks like a title"),
        ("Evening news\nMay 2026\n\nheck\ndarn\ndrat", "looks like a title"),
        ("Blocklist of the evening news\nheck", "looks like a title"),
        ("heck,mild\ndarn,checked", "line 1: 'mild' is in a second column"),
        ("word " * 30, "over 100 characters"),
        ("a\n" * blocklist.MAX_BYTES, "limit of 200 kB"),
        ("\n".join(map(str, range(blocklist.MAX_ENTRIES + 1))), "limit of 10000 entries"),
    ],
    ids=itertools.count(),
)
def test_invalid_list_is_rejected_with_reason(text, message):
    with pytest.raises(UsageError, match=message):
        read_blocklist(text)


@pytest.mark.parametrize(
    "template",
    [
        *("{number}. {}", "{number}) {}", "({number}) {}", "{number}.{}", "{number} {}", "• {}", "•{}", "- {}", "* {}"),
        *('"{}"', "“{}”", "'{}'", "„{}“", "«{}»", "`{}`", "- [x] {}", '{number}. "{}" # rude, mild', "{}!", "{}."),
        *("{} # rude", "{} #rude", "{} // rude", "{} (rude)", "{} (rude, mild)", "•\t{}", "{number}.\t{}"),
    ],
)
def test_list_syntax_is_not_part_of_an_entry(template):
    entries = ["darn", "heck it", "f***"]
    lines = [template.format(entry, number=number) for number, entry in enumerate(entries[:2], 1)]
    assert read_blocklist("\n".join(lines)) == entries[:2]
    assert read_blocklist("\n".join([*entries, "a$$", "2.5 kids", "'tis"])) == [*entries, "a$$", "2.5 kids", "'tis"]
