"""Finds the numbers and amounts of a text, to check that its translation has them."""

import regex

_DIGITS = r"\d+(?:[.,]\d+)*"
AMOUNT = regex.compile(rf"(?:\b[A-Z]{{1,2}})?\p{{Sc}}{_DIGITS}(?:(?:[mMkK]|bn)\b)?|{_DIGITS}\p{{Sc}}")
_NUMBER = regex.compile(rf"{AMOUNT.pattern}|\b\d[-–&]\d\b|{_DIGITS}%?")
_GROUP_SEPARATOR = regex.compile(r"(?<=\d)\s(?=\d{3}\b)")
MAX_SPELLED_NUMBER = 12  # A translation may write these as words, or convert them to a 24-hour clock.


def find_omitted_numbers(source: str, translation: str) -> list[str]:
    """Return the numbers of `source` that `translation` lacks, unless it has others that may be conversions."""
    expected = {_get_digits(number): number for number in _NUMBER.findall(source)}
    found = {_get_digits(number) for number in _NUMBER.findall(_GROUP_SEPARATOR.sub("", translation))}
    all_digits = _get_digits(translation)
    omitted = [
        number
        for digits, number in expected.items()
        if digits not in all_digits and (len(digits) > 2 or int(digits) > MAX_SPELLED_NUMBER or AMOUNT.match(number))
    ]
    if any(character.isnumeric() and character.isalpha() for character in translation):  # Chinese numerals.
        return []
    return omitted if len(omitted) > len(found - expected.keys()) else []


def _get_digits(text: str) -> str:
    return "".join(filter(str.isdecimal, text))
