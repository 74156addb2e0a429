import pytest

from livesub.errors import UsageError
from livesub.text.languages import get_language_name, parse_language, uses_spaces

SPELLINGS = {
    "de": ["de", "DE", " de ", "de-DE", "de_DE", "de-Latn-CH", "deu", "ger", "German", "Deutsch"],
    "zh": ["zh", "zh-CN", "zh-Hans", "zh-Hans-TW", "cmn", "Mandarin", "Simplified Chinese", "中文"],
    "yue": ["yue", "yue-HK", "Cantonese"],
    "es": ["es-419", "Español", "espanol"],
    "pt": ["pt-BR", "Brazilian Portuguese"],
    "ja": ["ja-JP", "日本語"],
    "ko": ["ko-KR", "한국어"],
    "he": ["iw"],
    "tl": ["tl", "Tagalog"],
    "lo": ["Lao"],
}


@pytest.mark.parametrize(("text", "code"), [(text, code) for code, texts in SPELLINGS.items() for text in texts])
def test_codes_tags_and_names_parse_to_the_code(text, code):
    assert parse_language(text) == code


@pytest.mark.parametrize("text", ["", "xx", "Germn", "und", "de-", "de,fr", "../de", "de.>", "auto"])
def test_unknown_language_error_quotes_the_input(text):
    with pytest.raises(UsageError, match="unknown language") as error:
        parse_language(text)
    assert repr(text) in str(error.value)


@pytest.mark.parametrize("text", ["zh-TW", "zh_hk", "zh-Hant", "zho-Hant-CN", "Traditional Chinese", "繁體中文"])
def test_traditional_chinese_never_becomes_simplified(text):
    with pytest.raises(UsageError, match=r"Traditional.*use zh for Simplified"):
        parse_language(text)


def test_non_default_script_is_rejected():
    with pytest.raises(UsageError, match="Serbian in Latin script"):
        parse_language("sr-Latn")


def test_names_and_word_spacing_follow_the_cldr():
    assert [get_language_name(code) for code in ["de", "zh", "yue"]] == ["German", "Chinese", "Cantonese"]
    assert all(map(uses_spaces, ["en", "ko", "ar", "vi"]))
    assert not any(map(uses_spaces, ["zh", "yue", "ja", "th", "km"]))
