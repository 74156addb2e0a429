"""Builds translation prompts in which the source is one known span of tokens."""

import bisect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from babel import Locale

from livesub.models.catalogue import TranslatorEntry, load_catalogue
from livesub.mt_engine import marian
from livesub.text.languages import get_language_name
from livesub.text.phrase_matcher import PhraseMatch, PhraseMatcher
from livesub.v1.messages_pb2 import TranslatedSentence

_WHITESPACE = re.compile(r"\s")
_PLACEHOLDER = "\ue000"  # Marks the positions of the terms and the source while the chat template is rendered.
MAX_PROMPT_TERMS = 16

type TermMatch = PhraseMatch[tuple[str, str]]  # The value is a glossary term and its translation.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    source_span: slice
    column_words: list[int]  # Per token of the span, its source word index.
    column_is_punctuation: list[bool]


class PromptBuilder:
    def __init__(self, tokenizer: Any, entry: TranslatorEntry) -> None:
        self._tokenizer, self._entry = tokenizer, entry
        self.is_chat = entry.chat and bool(tokenizer.chat_template)
        self._templates: dict[tuple[str, str], list[str]] = {}
        added_tokens = [*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens]
        markers = sorted({token for token in added_tokens if len(token.strip()) > 1})
        self._marker_start = re.compile(f"(?=(?:{'|'.join(map(re.escape, markers))}))(.)")

    def escape_special_tokens(self, text: str) -> str:
        """Insert a space into any substring that the tokenizer would parse as an added or special token."""
        return self._marker_start.sub(r"\1 ", text)

    def build_prompt(
        self,
        source_lang: str,
        target_lang: str,
        words: Sequence[str],
        accepted: str = "",
        terms: Mapping[str, str] | None = None,
        context: Sequence[TranslatedSentence] = (),
    ) -> Prompt:
        """A chat prompt lists the translations of `terms`; others substitute them. A titled prompt does both."""
        header, prefix, suffix = self._get_template(source_lang, target_lang)
        first_index = next((index for index, word in enumerate(words) if word), 0)
        words = [word.lstrip() if index == first_index else word for index, word in enumerate(words)]
        matches = _find_terms(terms, "".join(words)) if terms else []
        if self._entry.uses_context:
            words = [_WHITESPACE.sub(" ", word) for word in words]  # A line break would end the turn.
            turns = _list_examples(source_lang, target_lang) + [(pair.source, pair.target) for pair in context]
            separator = self.get_separator(source_lang, target_lang)
            header += self._format_completion_turns(turns + _list_terms(matches), prefix, suffix + separator)
        if matches and self.is_chat:
            header += self.escape_special_tokens(_format_term_instructions(matches))
        elif matches:
            words = _substitute_terms(words, matches)
        prefix, words = header + prefix, [self.escape_special_tokens(word) for word in words]
        word_ends = list(itertools.accumulate(map(len, words), initial=len(prefix)))[1:]
        text = prefix + "".join(words) + suffix
        tokens, spans = self._tokenize_with_offsets(text)
        if accepted:
            tokens = self._append_accepted_text(text, tokens, self.escape_special_tokens(accepted))
        indices = [index for index, (start, end) in enumerate(spans) if end > len(prefix) and start < word_ends[-1]]
        source_span = slice(indices[0], indices[-1] + 1) if indices else slice(0, 0)
        column_texts = [text[start:end] for start, end in spans[source_span]]
        return Prompt(
            tokens,
            source_span,
            # A whitespace token belongs to the next word.
            [min(bisect.bisect_left(word_ends, end), len(words) - 1) for _, end in spans[source_span]],
            [bool(column.strip()) and not any(map(str.isalnum, column)) for column in column_texts],
        )

    def get_separator(self, source_lang: str, target_lang: str) -> str:
        """Return the text between a titled prompt and its translation: no space follows a full-width colon."""
        return " " if self._get_template(source_lang, target_lang)[-1].endswith(":") else ""

    def _get_template(self, source_lang: str, target_lang: str) -> list[str]:
        if (source_lang, target_lang) not in self._templates:
            self._templates[source_lang, target_lang] = self._render_template(source_lang, target_lang)
        return self._templates[source_lang, target_lang]

    def _format_completion_turns(self, turns: Sequence[tuple[str, str]], prefix: str, suffix: str) -> str:
        lines = ([self.escape_special_tokens(_WHITESPACE.sub(" ", text)) for text in turn] for turn in turns)
        return "".join(f"{prefix}{source}{suffix}{target}\n\n" for source, target in lines)

    def _append_accepted_text(self, text: str, tokens: list[int], accepted: str) -> list[int]:
        """Return `tokens`, unchanged, followed by the tokens of `accepted`."""
        joined, _ = self._tokenize_with_offsets(text + accepted)
        if joined[: len(tokens)] == tokens:
            return joined
        # The tokenizer merged across the boundary, as it does for a colon and a quotation mark.
        return [*tokens, *self._tokenizer(accepted, add_special_tokens=False).input_ids]

    def _render_template(self, source_lang: str, target_lang: str) -> list[str]:
        """Return the text before the terms, between the terms and the source, and after the source."""
        entry = self._entry
        prompt_lang = next((lang for lang in (target_lang, source_lang) if lang in entry.user_in), None)
        user = entry.user_in[prompt_lang] if prompt_lang else entry.user
        language_names = Locale(prompt_lang).languages if prompt_lang else entry.names
        names = {
            field: language_names.get(lang) or get_language_name(lang)
            for field, lang in (("source_name", source_lang), ("target_name", target_lang))
        }
        target_tag = marian.find_target_tag(self._tokenizer, target_lang)
        text = _PLACEHOLDER + target_tag + user.format(source=_PLACEHOLDER, **names)
        if entry.title:
            text = entry.title_in.get(prompt_lang or "", entry.title).format(**names) + "\n\n" + text
        elif self.is_chat:
            turns = [("system", entry.system.format(**names))] if entry.system else []
            for source, target in _list_examples(source_lang, target_lang) if entry.examples else []:
                turns += [("user", user.format(source=source, **names)), ("assistant", target)]
            messages = [{"role": role, "content": content} for role, content in [*turns, ("user", text)]]
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        return text.split(_PLACEHOLDER)

    def _tokenize_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        if marian.is_marian_tokenizer(self._tokenizer):
            return marian.tokenize_with_offsets(self._tokenizer, text)
        add_special_tokens = self._entry.special_tokens and not self.is_chat
        encoded = self._tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
        return encoded.input_ids, encoded.offset_mapping


def _list_examples(source_lang: str, target_lang: str) -> list[tuple[str, str]]:
    examples = load_catalogue().examples
    return list(zip(examples.get(source_lang, []), examples.get(target_lang, []), strict=False))


def _find_terms(terms: Mapping[str, str], source: str) -> list[TermMatch]:
    matcher = PhraseMatcher[tuple[str, str]]()
    for term, translation in sorted(terms.items()):
        matcher.add_phrase(term, (term, translation))
    return list(matcher.find_longest_matches(source))


def _list_terms(matches: Sequence[TermMatch]) -> list[tuple[str, str]]:
    """List the terms in source order, so that a new term leaves the cached prompt prefix valid."""
    return list(dict.fromkeys(match.value for match in matches))[:MAX_PROMPT_TERMS]


def _format_term_instructions(matches: Sequence[TermMatch]) -> str:
    quoted = ([json.dumps(text, ensure_ascii=False) for text in term] for term in _list_terms(matches))
    return "".join(f"Translate {term} as {translation}.\n" for term, translation in quoted)


def _substitute_terms(words: Sequence[str], matches: Sequence[TermMatch]) -> list[str]:
    """Keep the word count. A translation replaces its term's last word, which is the one that completes the term."""
    pieces = list("".join(words))
    word_indices = [index for index, word in enumerate(words) for _ in word]  # Per character.
    for match in matches:
        pieces[match.start : match.end] = [match.value[1], *[""] * (match.end - match.start - 1)]
        word_start = word_indices.index(word_indices[match.start])
        word_indices[word_start : match.end] = [word_indices[match.end - 1]] * (match.end - word_start)
    result = [""] * len(words)
    for index, piece in zip(word_indices, pieces, strict=True):
        result[index] += piece
    return result
