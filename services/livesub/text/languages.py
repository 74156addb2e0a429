"""Language codes and names, from Babel's copy of the Unicode CLDR."""

import functools
import re
import unicodedata

from babel import Locale, localedata
from babel.core import get_global, parse_locale

from livesub.errors import UsageError

AUTO = "auto"  # The source language value that requests detection.
SOURCE = "source"  # In place of a target language: the transcript, in whichever language is spoken.
VERBATIM = "verbatim"  # The source transcript that every session keeps. It is never a target, so it is never muted.

_SPECIAL_CODES = {"und", "mul", "zxx"}
_SPACELESS_SCRIPTS = {"Hans", "Hant", "Jpan", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"}
_NAME_ALIASES = {"mandarin": "zh", "bengali": "bn", "farsi": "fa", "bahasa indonesia": "id"}  # Not in the CLDR.


def parse_language(text: str) -> str:
    """Return the ISO 639-1 code (639-3 if there is none) for a code, a tag, or an English or native name.

    A region is dropped. A tag whose script is not the code's default script raises `UsageError`.
    """
    key = _normalize_name(text)
    tag = _normalize_tag(key) or _load_english_names().get(key) or _load_native_names().get(key)
    if tag is None:
        raise UsageError(f"unknown language {text!r}: give a code such as de or a name such as German")
    code, region, script, *_ = parse_locale(tag)
    script, default_script = script or _get_default_script(f"{code}_{region}"), _get_default_script(code)
    if script and script != default_script:
        names = Locale("en").scripts
        raise UsageError(
            f"{text!r} requests {get_language_name(code)} in {names.get(script, script)} script, which is not "
            f"supported: use {code} for {names.get(default_script, default_script)} script"
        )
    return code


def parse_target_language(text: str) -> str:
    return SOURCE if _normalize_name(text) == SOURCE else parse_language(text)


def get_language_name(code: str) -> str:
    """Return the language's English name, or `code` if it has none."""
    return str(Locale("en").languages.get(code, code))


def uses_spaces(code: str) -> bool:
    """Whether the language puts spaces between words."""
    return _get_default_script(code) not in _SPACELESS_SCRIPTS


def uses_latin_script(code: str) -> bool:
    return _get_default_script(code) == "Latn"


def _normalize_name(name: str) -> str:
    """Fold case, remove accents from Latin letters and collapse whitespace."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", " ".join(name.casefold().split())))


def _get_default_script(tag: str) -> str | None:
    full_tag = get_global("likely_subtags").get(tag)
    return parse_locale(full_tag)[2] if full_tag else None


def _normalize_tag(key: str) -> str | None:
    """Rewrite a language tag with its shortest code. Return None if `key` is not a tag."""
    match = re.fullmatch(r"([a-z]{2,3})((?:_[a-z]{4})?(?:_[a-z]{2}|_[0-9]{3})?)", key.replace("-", "_"))
    if match is None:
        return None
    code, subtags = match.groups()
    known_codes = Locale("en").languages
    # The CLDR aliases some ISO 639-1 codes, such as tl, that speech models still use.
    if len(code) == 3 or code not in known_codes:
        code = get_global("language_aliases").get(code, code)
    language = code.partition("_")[0]
    if language not in known_codes or language in _SPECIAL_CODES:
        return None
    return language + subtags if subtags else code


@functools.cache
def _load_english_names() -> dict[str, str]:
    names = Locale("en").languages.items()
    return {_normalize_name(name): tag for tag, name in names if tag not in _SPECIAL_CODES} | _NAME_ALIASES


@functools.cache
def _load_native_names() -> dict[str, str]:
    """Loads one locale per language, which takes nearly a second, so it is tried last."""
    tags = [tag for tag in _load_english_names().values() if len(tag) == 2] + ["yue", "fil", "zh_Hans", "zh_Hant"]
    names = {tag: Locale.parse(tag).languages.get(tag) for tag in tags if localedata.exists(tag)}
    return {_normalize_name(name): tag for tag, name in names.items() if name}
