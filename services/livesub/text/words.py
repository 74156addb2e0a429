"""Word splitting and sentence-end detection, for scripts with and without spaces."""

from collections.abc import Sequence

import regex

# Script, not Script_Extensions: the latter includes marks that Latin text also uses, such as the middle dot.
SPACELESS = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\u3001-\u303f\u3099-\u30a0\u30fb\u30fc"  # CJK punctuation; voicing and length marks
    r"\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff9f]"  # full-width punctuation, half-width kana
)
_GRAPHEME = regex.compile(r"\X")
_PUNCTUATION = regex.compile(r"\p{P}")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")
_CLOSING = regex.compile(r"[\p{Pe}\p{Pf}\p{Terminal_Punctuation}…]+")

# German closes a quotation with marks that open one elsewhere, so either kind may follow a terminator.
# (?r) matches backwards from the end, where a search would try every start position.
_SENTENCE_END = regex.compile(r"""(?r)(?P<terminators>[\p{Sentence_Terminal}…]+)[\p{Pe}\p{Pf}\p{Pi}"'\s]*""")
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{M}\p{N}.'’]*")
_FIRST_WORD = regex.compile(r"[\p{L}\p{N}]+")
_INITIALS = regex.compile(r"\p{Cased}|\p{Cased}{1,2}(\.\p{Cased}{1,2})+")
_LABEL_START = regex.compile(r"\s*[\[(]")
_MAX_DROPPED_SUFFIX_LETTERS = 3


def _parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# None of these is also an ordinary word. Case matters: "Ms." is an abbreviation, "20 ms." ends a sentence.
_ABBREVIATIONS = _parse_word_set(
    "Dr Drs Mr Mrs Ms Mx Prof St Mt Sr Jr Rev Gen Gov Sen Rep Lt Col Capt Sgt Hon Messrs vs cf approx "
    "Hr Fr Nr bzw ca vgl ggf evtl inkl sog Mio Mrd Mme Mlle MM Sra Srta Dra Ud Uds Sig Dott Ing Avv"
)
_ABBREVIATIONS_BEFORE_NUMBER = _parse_word_set(
    "no nos fig figs eq sec vol ch pp art tab jan feb mar apr aug sep sept oct nov dec"
)
_SENTENCE_FINAL_ABBREVIATIONS = _parse_word_set("etc usw ecc al inc ltd co corp")
_NOUNS_BEFORE_LETTER = _parse_word_set("plan vitamin option type grade gate class group section appendix platform")
_SENTENCE_OPENERS = _parse_word_set(
    "The This That These Those There It He She We They You But And So Then Now What Why How When Where Who If In "
    "My Our Your Nobody Never Please Yes No Let"
)
_WORDS_AFTER_ORDINAL = _parse_word_set(
    "Januar Februar März April Mai Juni Juli August September Oktober November Dezember Jahrhundert"
)


def is_spaceless(char: str) -> bool:
    """Whether `char` belongs to a script written without spaces, including that script's punctuation."""
    return SPACELESS.match(char) is not None


def split_words(text: str) -> list[str]:
    """Split `text` into words that concatenate back to it, with whitespace collapsed and right-stripped.

    A word keeps its leading space. In a spaceless script each grapheme is a word. Punctuation stays with
    the word it closes or opens, even across a space, as in French "oui !".
    """
    words: list[str] = []
    follows_opening = False
    for index, token in enumerate(text.split()):
        first_word, *other_words = _split_token(token)
        if index or text[0].isspace():
            first_word = " " + first_word
        if words and (follows_opening or _CLOSING.fullmatch(token)):
            words[-1] += first_word
        else:
            words.append(first_word)
        words += other_words
        follows_opening = _OPENING.fullmatch(token) is not None
    return words


def _split_token(token: str) -> list[str]:
    """Split a whitespace-free `token` at the graphemes of spaceless scripts."""
    if not SPACELESS.search(token):
        return [token]
    words = [""]
    last_letter = punctuation = ""
    in_quotes = False
    for grapheme in _GRAPHEME.findall(token):
        if _PUNCTUATION.match(grapheme):
            punctuation += grapheme
            in_quotes ^= grapheme == '"'
            continue
        if last_letter and SPACELESS.search(last_letter + punctuation + grapheme):
            split_index = _find_opening_punctuation(punctuation, in_quotes)
            words[-1] += punctuation[:split_index]
            words.append(punctuation[split_index:] + grapheme)
        else:
            words[-1] += punctuation + grapheme
        last_letter, punctuation = grapheme, ""
    words[-1] += punctuation
    return words


def _find_opening_punctuation(punctuation: str, in_quotes: bool) -> int:
    """Return the index from which the `punctuation` between two words belongs to the second."""
    if opening := _OPENING.search(punctuation):
        return int(opening.start())
    return punctuation.rindex('"') if in_quotes and '"' in punctuation else len(punctuation)


def ends_sentence(
    word: str, next_word: str | None, previous_words: Sequence[str] = (), follows_pause: bool = False
) -> bool:
    """Whether a sentence ends after `word`. `next_word` is None if it is not known yet.

    `previous_words` are the sentence's, and `follows_pause` tells whether a pause precedes `next_word`.
    """
    if (ending := _SENTENCE_END.match(word)) is None:
        return False
    next_stem = match[0] if (match := _FIRST_WORD.search(next_word or "")) else ""
    if ending["terminators"].endswith(("..", "…", "。。")):
        return next_stem.istitle() and next_stem != "I" and (follows_pause or next_stem in _SENTENCE_OPENERS)
    text = "".join([*previous_words, word])
    has_one_case = bool(previous_words or follows_pause) and (text.islower() or text.isupper())
    is_quoted = ending.end("terminators") < len(word.rstrip())
    may_start_in_lower_case = (has_one_case and text.islower()) or _LABEL_START.match(next_word or "")
    if next_stem.islower() and next_stem[0].isalpha() and (is_quoted or not may_start_in_lower_case):
        return False
    if ending["terminators"] != ".":
        return True
    stem = match[0] if (match := _LAST_WORD.match(word[: ending.start()])) else ""
    if len(stem) == 1 and stem.isalpha() and next_stem:  # An initial, or a word such as "I" or the B of "plan B".
        follows_noun = bool(previous_words) and previous_words[-1].strip().lower() in _NOUNS_BEFORE_LETTER
        if follows_pause or follows_noun or next_stem.capitalize() in _SENTENCE_OPENERS:
            return True
    if (has_one_case or stem.isupper()) and stem.capitalize() in _ABBREVIATIONS:
        return stem.lower() == "ms" and bool(previous_words) and previous_words[-1][-1].isdigit()
    return not _is_abbreviation(stem.lower() if stem.isupper() and len(stem) > 1 else stem, next_stem)


def _is_abbreviation(stem: str, next_stem: str) -> bool:
    if stem in _ABBREVIATIONS or _INITIALS.fullmatch(stem):
        return True
    if stem.lower() in _SENTENCE_FINAL_ABBREVIATIONS:
        return not next_stem[:1].isupper()
    if stem.isdigit():
        return len(stem) <= 2 and next_stem in _WORDS_AFTER_ORDINAL
    return stem.lower() in _ABBREVIATIONS_BEFORE_NUMBER and next_stem[:1].isdigit()


def normalize_continuation(committed_text: str, text: str) -> str:
    """Adjust `text` so that appending it does not change the last word of `committed_text`.

    If a model extends that word, a short suffix is dropped and a longer one becomes a separate word.
    """
    if not committed_text:
        return text.lstrip()
    if not text or is_spaceless(committed_text[-1]) or is_spaceless(text[0]):
        return text
    suffix = split_words(text)[0] if not text[0].isspace() else ""
    letter_count = sum(char.isalnum() for char in suffix)
    if not letter_count:
        return text
    if letter_count <= _MAX_DROPPED_SUFFIX_LETTERS and suffix[:letter_count].isalpha() and suffix[0].islower():
        return text[letter_count:]
    return " " + text.removeprefix("-")
