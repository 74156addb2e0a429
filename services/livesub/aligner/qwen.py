"""Qwen3-ForcedAligner on transformers' classes, with a batch of requests packed into one token sequence."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import Qwen3ASRForTokenClassification, Qwen3ASRProcessor
from transformers.models.qwen3_asr.processing_qwen3_asr import (
    FORCED_ALIGNER_LANGUAGES,
    LANGUAGE_CODE_TO_NAME,
    _fix_timestamps,
)

from livesub.aligner.forced_aligner import AlignedWord, normalize_word
from livesub.errors import UsageError
from livesub.messages.audio import Samples
from livesub.models.decoding.batch import MAX_LOGIT_ROWS, MAX_TOKENS, SequenceInput
from livesub.models.decoding.forward_pass import create_forward_pass
from livesub.models.decoding.kv_cache import KVCache
from livesub.models.hardware_config import HardwareConfig
from livesub.models.model_loader import MODEL_LOAD_LOCK
from livesub.models.qwen.audio_encoder import AudioEncoder, TextOnlyTokenizer
from livesub.models.qwen.text_decoder import extract_text_decoder
from livesub.runtime.thread_executor import Batcher, ThreadExecutor

MAX_BATCH_SIZE = 24  # Bounds the memory of the KV caches, which live for one batch.

type _Job = tuple[Samples, list[str]]


class QwenAligner:
    """`model` is a `Qwen3ASRForTokenClassification`, whose classes are time steps of `step_ms`."""

    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: Any,
        executor: ThreadExecutor,
        step_ms: float = 80,
        use_cuda_graphs: bool = True,
    ) -> None:
        self.name, self._executor, self._step_ms = name, executor, step_ms
        self._encoder = AudioEncoder(model.model)
        self._live_batcher = Batcher(self.predict_steps, executor, max_batch_size=MAX_BATCH_SIZE)
        self._text_tokenizer = TextOnlyTokenizer(tokenizer)
        self._start_token, self._end_token = tokenizer.convert_tokens_to_ids(["<|audio_start|>", "<|audio_end|>"])
        self._audio_token, self._timestamp_token = model.config.audio_token_id, model.config.timestamp_token_id
        decoder = extract_text_decoder(model, model.score)
        self._forward_pass = executor.submit_job(
            lambda: create_forward_pass(decoder, [], MAX_TOKENS, use_cuda_graphs)
        ).result()
        if use_cuda_graphs and model.device.type == "cuda":
            executor.submit_job(self._encoder.capture_graphs).result()

    @classmethod
    def from_checkpoint(cls, name: str, directory: Path, hardware: HardwareConfig) -> Self:
        model = hardware.load_model(Qwen3ASRForTokenClassification, directory)
        with MODEL_LOAD_LOCK:
            processor = Qwen3ASRProcessor.from_pretrained(directory)
        executor = hardware.create_executor(name)
        return cls(name, model, processor.tokenizer, executor, processor.timestamp_segment_time, hardware.cuda_graphs)

    def supports_language(self, lang: str) -> bool:
        return LANGUAGE_CODE_TO_NAME.get(lang) in FORCED_ALIGNER_LANGUAGES

    async def align_words(self, samples: Samples, lang: str, words: Sequence[str], live: bool) -> list[AlignedWord]:
        texts = [text for word in words if (text := normalize_word(word))]
        if len(self.build_prompt(self._encoder.count_tokens(samples), texts)) > MAX_TOKENS:
            raise UsageError(f"the audio and words to align are over the limit of {MAX_TOKENS} tokens")
        if live:
            steps = await self._live_batcher.submit_item((samples, texts))
        else:
            (steps,) = await self._executor.run_job(lambda: self.predict_steps([(samples, texts)]))
        times = [round(step * self._step_ms) for step in steps]
        if times != sorted(times):
            times = _fix_timestamps(np.array(times))
        return [AlignedWord(*fields) for fields in zip(texts, times[::2], times[1::2], strict=True)]

    def build_prompt(self, audio_token_count: int, texts: Sequence[str]) -> list[int]:
        tokens = [self._start_token, *[self._audio_token] * audio_token_count, self._end_token]
        for text in texts:
            tokens += [*self._text_tokenizer.encode(text), self._timestamp_token, self._timestamp_token]
        return tokens

    @torch.inference_mode()
    def predict_steps(self, jobs: list[_Job]) -> list[list[int]]:
        """Return, per job, the start and end step of each word."""
        embeddings = self._encoder([samples for samples, _ in jobs])
        sequences = [
            sequence
            for audio, (_, texts) in zip(embeddings, jobs, strict=True)
            for sequence in self._build_sequences(audio, texts)
        ]
        steps = (step for output in self._forward_pass.run_sequences(sequences) for step in output.tokens)
        return [[next(steps) for _ in range(2 * len(texts))] for _, texts in jobs]

    def _build_sequences(self, audio: torch.Tensor, texts: Sequence[str]) -> Iterator[SequenceInput]:
        """Split the prompt into parts of at most `MAX_LOGIT_ROWS` timestamps, which share one KV cache."""
        prompt = self.build_prompt(len(audio), texts)
        cache, start = KVCache(self._forward_pass.layout, len(prompt)), 0
        timestamps = [index for index, token in enumerate(prompt) if token == self._timestamp_token]
        for indices in itertools.batched(timestamps, MAX_LOGIT_ROWS):
            end, logit_indices = indices[-1] + 1, [index - start for index in indices]
            positions, embeddings = list(range(start, end)), None if start else audio
            yield SequenceInput(cache, prompt[start:end], positions, logit_indices, None, embeddings, 1)
            start = end
