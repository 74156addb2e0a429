"""Adds what Marian's tokenizer (Opus-MT) lacks: offsets, target tag selection and incremental detokenization."""

import contextlib
import unicodedata
from typing import Any

from livesub.errors import UsageError
from livesub.text.languages import get_language_name, parse_language

SENTENCEPIECE_SPACE = "▁"


def is_marian_tokenizer(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "spm_source")


def find_target_tag(tokenizer: Any, lang: str) -> str:
    """Return the tag, such as ">>cmn_Hans<<", that selects `lang` in a model with several target languages."""
    tags: list[str] = tokenizer.supported_language_codes if is_marian_tokenizer(tokenizer) else []
    for tag in sorted(tags, key=lambda tag: ("_Hans" not in tag, len(tag))):  # ">>cmn<<" mixes scripts.
        with contextlib.suppress(UsageError):
            if parse_language(tag[2:-2]) == lang:
                return tag
    if tags:
        raise UsageError(f"this Opus-MT model does not support {get_language_name(lang)} as a target")
    return ""


def tokenize_with_offsets(tokenizer: Any, text: str) -> tuple[list[int], list[tuple[int, int]]]:
    """Return token ids and character spans. Pieces are normalised text, so spans come from counting characters."""
    pieces = tokenizer.tokenize(text)
    offsets = [offset for offset, char in enumerate(text) for _ in _list_printable_chars(char)]
    spans, count = [], 0
    for piece in pieces:
        covered = offsets[count : (count := count + len(_list_printable_chars(piece.replace(SENTENCEPIECE_SPACE, ""))))]
        next_offset = offsets[count] if count < len(offsets) else len(text)
        spans.append((covered[0], covered[-1] + 1) if covered else (next_offset, next_offset))
    return [*tokenizer.convert_tokens_to_ids(pieces), tokenizer.eos_token_id], [*spans, (0, 0)]


def _list_printable_chars(text: str) -> list[str]:
    """Return the NFKD characters of `text` that no normalisation drops or changes."""
    return [char for char in unicodedata.normalize("NFKD", text) if unicodedata.category(char)[0] not in "CZ"]


class MarianDetokenizer:
    """Maps each piece to its text directly: pieces are complete characters, and `decode` drops a lone space."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def append_token_texts(self, texts: list[str], tokens: list[int]) -> None:
        pieces = self._tokenizer.convert_ids_to_tokens(tokens[len(texts) :])
        texts += [piece.replace(SENTENCEPIECE_SPACE, " ") for piece in pieces]
