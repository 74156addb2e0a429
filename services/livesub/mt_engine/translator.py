"""Generates the drafts for a `DraftRequest`, with each token's attention to the source. Makes no commit decisions."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol

import regex
import torch

from livesub.errors import UsageError
from livesub.messages.attention_slices import pack_attention
from livesub.models.catalogue import TranslatorEntry, load_catalogue
from livesub.models.decoding.decoding_state import AttentionWeights, DecodingState, Head
from livesub.models.decoding.incremental_detokenizer import IncrementalDetokenizer
from livesub.models.decoding.seq2seq_runner import Seq2SeqRunner
from livesub.mt_engine import self_check
from livesub.mt_engine.head_file import HeadFile, HeadSet
from livesub.mt_engine.marian import MarianDetokenizer, is_marian_tokenizer
from livesub.mt_engine.ngram_speculator import NgramSpeculator
from livesub.mt_engine.placeholders import Placeholders
from livesub.mt_engine.prompt_builder import Prompt, PromptBuilder
from livesub.mt_engine.truecasing import Truecaser
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.languages import uses_latin_script, uses_spaces
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Draft, DraftRequest, DraftToken

CONTEXT_TOKENS = 1024
REFRESH_TOKENS = 4  # With `keep_target_cache`, the number of accepted tokens that are recomputed for each draft.
MAX_SPECULATORS, MAX_CACHED_CHARACTERS = 1024, 4096
_NON_LATIN_LETTER = regex.compile(r"(?![\p{Latin}\p{Greek}\p{Common}])\p{L}|\u30fc")


class Engine(Protocol):
    """Runs a decoder-only model."""

    @property
    def failure_reason(self) -> str:
        """The cause of a permanent failure, or an empty string."""

    def run_decoding(self, decoding: DecodingState) -> AsyncGenerator[None]:
        """Advance `decoding`, yielding after each step. Closing the generator cancels the work."""

    async def close(self) -> None: ...


class Translator(ABC):
    context_length = CONTEXT_TOKENS

    def __init__(self, entry: TranslatorEntry, tokenizer: Any, heads: HeadFile | None, stop_tokens: set[int]) -> None:
        self.name, self.entry, self.heads, self._tokenizer = entry.name, entry, heads, tokenizer
        self._prompt_builder = PromptBuilder(tokenizer, entry)
        self._detokenizer = (MarianDetokenizer if is_marian_tokenizer(tokenizer) else IncrementalDetokenizer)(tokenizer)
        self._truecaser = Truecaser(tokenizer)
        self._is_in_vocabulary = functools.lru_cache(MAX_CACHED_CHARACTERS)(
            lambda character: tokenizer.unk_token_id not in tokenizer.encode(character, add_special_tokens=False)
        )
        self.attention_error: float | None = None  # The result of the self-check.
        special_tokens = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        entry_tokens = {token_id for token, token_id in tokenizer.get_added_vocab().items() if token in entry.stops}
        self._stop_tokens = frozenset(stop_tokens | entry_tokens | special_tokens | set(tokenizer.all_special_ids))

    async def run_self_check(self, reference: self_check.ReferenceOutput) -> None:
        self.attention_error = await self_check.run_self_check(
            self.name, reference, lambda decoding: self._run_decoding(reference.encoder_input, decoding)
        )

    async def close(self) -> None:  # noqa: B027
        """Release any resource that would outlive this process."""

    @abstractmethod
    def _build_inputs(self, request: DraftRequest) -> tuple[Prompt, list[int]]:
        """Return the prompt that contains the source, and the decoder's input tokens."""

    @abstractmethod
    def _run_decoding(self, prompt_tokens: list[int], decoding: DecodingState) -> AsyncGenerator[None]: ...

    def _record_translation(self, prompt: Prompt, decoding: DecodingState) -> None:  # noqa: B027
        """Called with the finished translation of each complete sentence."""

    def _get_head_set(self, request: DraftRequest) -> HeadSet | None:
        return self.heads.get_head_set(request.pair.source_lang, request.pair.target_lang) if self.heads else None

    def prepare_decoding(self, request: DraftRequest) -> tuple[Prompt, DecodingState]:
        if not request.source:
            raise UsageError("the draft request has an empty source")
        prompt, decoder_input = self._build_inputs(request)
        capacity = self.context_length - max(len(prompt.tokens), len(decoder_input))
        if capacity <= 0:
            raise UsageError(f"the sentence is over the limit of {self.context_length} tokens")
        max_new_tokens = request.max_tokens or _estimate_max_tokens(prompt)
        head_set = self._get_head_set(request)
        return prompt, DecodingState(
            decoder_input,
            min(max_new_tokens, capacity),
            self._stop_tokens,
            [token for token in request.hint if token < len(self._tokenizer)],
            repetition_penalty=request.repetition_penalty or self.entry.repetition_penalty,
            heads=head_set.heads if head_set else (),
            source_span=prompt.source_span,
            stream=request.stream,
            batchable=request.live,
        )

    async def capture_attention(
        self, request: DraftRequest, target: str, heads: Sequence[Head]
    ) -> tuple[Prompt, list[str], list[AttentionWeights]]:
        """Teacher-force `target`. Return the prompt, each token's text, and the attention rows of `heads`."""
        prompt, decoding = self.prepare_decoding(request)
        completed = DraftRequest(pair=request.pair, source=request.source, accepted=target, terms=request.terms)
        tokens = self.prepare_decoding(completed)[1].prompt[len(decoding.prompt) :]
        decoding = replace(decoding, hint=tokens, forced_count=len(tokens), max_new_tokens=len(tokens) + 1, heads=heads)
        return prompt, (await self._decode_to_texts(prompt, decoding))[: len(tokens)], decoding.attention_rows

    async def _decode_to_texts(self, prompt: Prompt, decoding: DecodingState) -> list[str]:
        async for _ in self._run_decoding(prompt.tokens, decoding):
            pass
        texts: list[str] = []
        self._detokenizer.append_token_texts(texts, decoding.output)
        return texts

    def _normalize_request(self, original: DraftRequest) -> tuple[DraftRequest, Placeholders]:
        """Return a copy whose text has ordinary letter case, and placeholders for what must stay unchanged."""
        request, is_latin = copy.deepcopy(original), uses_latin_script(original.pair.source_lang)
        for sentence in request.context if self.entry.uses_context else ():
            sentence.source = "".join(self._truecaser.restore_case(split_words(sentence.source)))

        def is_known(character: str) -> bool:
            if is_latin and _NON_LATIN_LETTER.match(character):  # Quoted, so it must not be transliterated.
                return False
            return not self.entry.uses_placeholders or self._is_in_vocabulary(character)

        replaces_amounts = self.entry.uses_placeholders
        placeholders = Placeholders(self._truecaser.restore_case(request.source), is_known, replaces_amounts)
        request.source[:], request.accepted = placeholders.words, placeholders.replace_originals(request.accepted)
        return request, placeholders

    async def generate_drafts(self, request: DraftRequest) -> AsyncGenerator[Draft]:
        request, placeholders = self._normalize_request(request)
        prompt, decoding = self.prepare_decoding(request)
        head_set = self._get_head_set(request)
        texts: list[str] = []
        async with aclosing(self._run_decoding(prompt.tokens, decoding)) as steps:
            async for _ in steps:
                self._detokenizer.append_token_texts(texts, decoding.output)
                line = _truncate_at_newline(texts, bool(request.accepted))
                if line is not None or decoding.stopped:
                    end = Draft.STOP_TOKEN
                else:
                    end = Draft.TOKEN_LIMIT if decoding.finished else Draft.GROWING
                if end and _is_final(request):
                    self._record_translation(prompt, decoding)
                if end or not request.whole:
                    restored = placeholders.restore_tokens(texts if line is None else line)
                    tokens = zip(decoding.output, restored, decoding.log_probs, strict=False)
                    yield Draft(
                        tokens=[DraftToken(id=token, text=text, log_prob=log_prob) for token, text, log_prob in tokens],
                        attention=pack_attention(decoding.attention_rows),
                        column_words=prompt.column_words,
                        column_is_punctuation=prompt.column_is_punctuation,
                        end=end,
                        own_query=bool(head_set and head_set.query == "own"),
                        min_source_attention=self.entry.min_source_attention,
                    )
                if end:
                    return


def _is_final(request: DraftRequest) -> bool:
    """Whether the request is for the rest of a sentence that has ended."""
    return not request.max_tokens


def _estimate_max_tokens(prompt: Prompt) -> int:
    return 4 * len(prompt.column_words) + 24  # Byte-level vocabularies use up to three for one Chinese character.


def _truncate_at_newline(texts: list[str], has_text: bool) -> list[str] | None:
    """Return the token texts of the first non-empty line, or None if it is unfinished. Later lines are commentary."""
    for index, text in enumerate(texts):
        prefix, newline, _ = text.partition("\n")
        has_text = has_text or bool(prefix.strip())
        if newline and has_text:
            return [*texts[:index], prefix]
    return None


class DecoderOnlyTranslator(Translator):
    def __init__(
        self, entry: TranslatorEntry, tokenizer: Any, heads: HeadFile | None, stop_tokens: set[int], engine: Engine
    ) -> None:
        super().__init__(entry, tokenizer, heads, stop_tokens)
        self.engine = engine
        # Per language pair, the text that the model generates between a completion prompt and the translation.
        self._separators: dict[tuple[str, str], str] = {}
        self._get_speculator = functools.lru_cache(MAX_SPECULATORS)(lambda stream: NgramSpeculator())

    def prepare_decoding(self, request: DraftRequest) -> tuple[Prompt, DecodingState]:
        prompt, decoding = super().prepare_decoding(request)
        # In Chinese, keys that were computed for a shorter source make the model end the sentence early.
        if self.entry.keep_target_cache and (uses_spaces(request.pair.target_lang) or not _is_final(request)):
            decoding.refresh_count = REFRESH_TOKENS
        speculator, source = self._get_speculator(request.stream), prompt.tokens[prompt.source_span]
        decoding.propose_tokens = lambda output, hint: speculator.propose_tokens(source, prompt.tokens + output, hint)
        return prompt, decoding

    def _record_translation(self, prompt: Prompt, decoding: DecodingState) -> None:
        self._get_speculator(decoding.stream).record_tokens(prompt.tokens[prompt.source_span.stop :] + decoding.output)

    async def generate_drafts(self, request: DraftRequest) -> AsyncGenerator[Draft]:
        pair = request.pair.source_lang, request.pair.target_lang
        if not (self._prompt_builder.is_chat or self.entry.title or pair in self._separators):
            self._separators[pair] = await self._detect_separator(*pair)
        async with aclosing(super().generate_drafts(request)) as drafts:
            async for draft in drafts:
                yield draft

    async def _detect_separator(self, source_lang: str, target_lang: str) -> str:
        """Accepted text has no leading space, so test on a fixed sentence whether the model generates one."""
        examples = load_catalogue().examples
        words = split_words(examples.get(source_lang, examples["en"])[-1])
        prompt = self._prompt_builder.build_prompt(source_lang, target_lang, words)
        decoding = DecodingState(prompt.tokens, 1, frozenset(), stream=f" separator {source_lang}-{target_lang}")
        return " " if (await self._decode_to_texts(prompt, decoding))[0].startswith(" ") else ""

    @property
    def failure_reason(self) -> str:
        return self.engine.failure_reason

    async def close(self) -> None:
        await self.engine.close()

    def _build_inputs(self, request: DraftRequest) -> tuple[Prompt, list[int]]:
        pair = request.pair.source_lang, request.pair.target_lang
        builder = self._prompt_builder
        separator = builder.get_separator(*pair) if self.entry.title else self._separators.get(pair, "")
        arguments = *pair, request.source, request.accepted and separator + request.accepted, request.terms
        prompt = builder.build_prompt(*arguments, request.context)
        if request.context and len(prompt.tokens) + _estimate_max_tokens(prompt) > self.context_length:
            prompt = builder.build_prompt(*arguments)
        return prompt, prompt.tokens

    def _run_decoding(self, prompt_tokens: list[int], decoding: DecodingState) -> AsyncGenerator[None]:
        return self.engine.run_decoding(decoding)


class EncoderDecoderTranslator(Translator):
    def __init__(
        self, entry: TranslatorEntry, tokenizer: Any, heads: HeadFile | None, model: Any, executor: ThreadExecutor
    ) -> None:
        super().__init__(entry, tokenizer, heads, set())
        self.model, self._executor = model, executor
        self.context_length = min(CONTEXT_TOKENS, getattr(model.config, "max_position_embeddings", CONTEXT_TOKENS))
        self._suppressed_tokens = sorted(self._stop_tokens - {tokenizer.eos_token_id})

    def _build_inputs(self, request: DraftRequest) -> tuple[Prompt, list[int]]:
        pair = request.pair.source_lang, request.pair.target_lang
        prompt = self._prompt_builder.build_prompt(*pair, request.source, terms=request.terms)
        accepted = self._prompt_builder.escape_special_tokens(request.accepted)
        accepted_tokens = self._tokenizer(text_target=accepted, add_special_tokens=False).input_ids
        return prompt, [self.model.config.decoder_start_token_id, *accepted_tokens]

    async def _run_decoding(self, prompt_tokens: list[int], decoding: DecodingState) -> AsyncGenerator[None]:
        @torch.inference_mode()
        def create_runner() -> Seq2SeqRunner:
            encoded = self.model.get_encoder()(torch.tensor([prompt_tokens], device=self.model.device))[0]
            return Seq2SeqRunner(self.model, encoded, decoding, self._suppressed_tokens)

        runner = await self._executor.run_job(create_runner)
        while not decoding.finished:
            await self._executor.run_job(runner.run_pass)
            yield
