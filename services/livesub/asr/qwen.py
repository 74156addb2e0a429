"""Qwen3-ASR on transformers' classes, batched across sessions, with the previous hypothesis as speculative tokens."""

from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer, Qwen3ASRForConditionalGeneration
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

from livesub.asr.biasing import transcribe_with_biasing
from livesub.asr.recogniser import Hypothesis, Utterance, build_words, compute_uncertainties
from livesub.messages.audio import Samples
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.models.decoding.decoding_state import DecodingState
from livesub.models.decoding.incremental_detokenizer import IncrementalDetokenizer
from livesub.models.hardware_config import HardwareConfig
from livesub.models.model_loader import MODEL_LOAD_LOCK
from livesub.models.qwen.audio_encoder import AudioEncoder, TextOnlyTokenizer
from livesub.models.qwen.text_decoder import extract_text_decoder
from livesub.runtime.thread_executor import Batcher, ThreadExecutor
from livesub.text.languages import AUTO

CONTEXT_TOKENS = 768  # The longest tail, 27 s, is 351 tokens of audio and up to 336 of text.
MIN_NEW_TOKENS = 24  # Regardless of the stable text's length.
MAX_TERM_TOKENS = 32
BEFORE_TERMS = "<|im_start|>system\n"
BEFORE_AUDIO = "<|im_end|>\n<|im_start|>user\n<|audio_start|>"
AFTER_AUDIO = "<|audio_end|><|im_end|>\n<|im_start|>assistant\nlanguage {}<asr_text>"


class QwenRecogniser:
    """Modifies `model`, a `Qwen3ASRForConditionalGeneration`, so that its `generate` method no longer works."""

    needs_aligner = True
    window_ms = None

    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: Any,
        executor: ThreadExecutor,
        slot_count: int,
        use_cuda_graphs: bool = True,
    ) -> None:
        self.name = name
        self._executor, self._detokenizer = executor, IncrementalDetokenizer(tokenizer)
        self._encoder = AudioEncoder(model.model)
        if use_cuda_graphs and model.device.type == "cuda":
            executor.submit_job(self._encoder.capture_graphs).result()
        self._live_batcher = Batcher(self._encoder, executor, max_batch_size=slot_count)
        decoder = extract_text_decoder(model, model.lm_head)
        self._runner = CausalRunner(decoder, [], slot_count, CONTEXT_TOKENS, executor, use_cuda_graphs=use_cuda_graphs)
        self._text_tokenizer = TextOnlyTokenizer(tokenizer)
        self._audio_token, eos_tokens = model.config.audio_token_id, model.config.eos_token_id
        self._stop_tokens = frozenset([eos_tokens] if isinstance(eos_tokens, int) else eos_tokens)
        self._before_terms: list[int] = tokenizer.encode(BEFORE_TERMS, add_special_tokens=False)
        self._before_audio: list[int] = tokenizer.encode(BEFORE_AUDIO, add_special_tokens=False)
        self._after_audio: dict[str, list[int]] = {
            lang: tokenizer.encode(AFTER_AUDIO.format(language), add_special_tokens=False)
            for lang, language in LANGUAGE_CODE_TO_NAME.items()
        }
        self._after_audio[AUTO] = tokenizer.encode(AFTER_AUDIO.partition(" {}")[0], add_special_tokens=False)

    @classmethod
    def from_checkpoint(cls, name: str, directory: Path, hardware: HardwareConfig, slot_count: int) -> Self:
        model = hardware.load_model(Qwen3ASRForConditionalGeneration, directory)
        with MODEL_LOAD_LOCK:
            tokenizer = AutoTokenizer.from_pretrained(directory)
        return cls(name, model, tokenizer, hardware.create_executor(name), slot_count, hardware.cuda_graphs)

    def supports_language(self, lang: str) -> bool:
        return lang in self._after_audio

    async def detect_language(self, samples: Samples) -> dict[str, float]:
        text = self._text_tokenizer.decode((await self.decode_utterance(Utterance(samples, AUTO))).output).lstrip()
        return {lang: 1.0 for lang, name in LANGUAGE_CODE_TO_NAME.items() if text.startswith(name)}

    async def transcribe_utterance(self, utterance: Utterance) -> Hypothesis:
        return await transcribe_with_biasing(utterance, self._compute_hypothesis)

    async def _compute_hypothesis(self, utterance: Utterance) -> Hypothesis:
        decoding = await self.decode_utterance(utterance)
        text = self._text_tokenizer.decode(decoding.output)
        words = build_words(utterance.stable, text, len(utterance.samples) if decoding.stopped else None)
        texts: list[str] = []
        self._detokenizer.append_token_texts(texts, decoding.output)
        uncertainties = compute_uncertainties([utterance.stable, *texts], [0, *decoding.log_probs], words)
        return Hypothesis(words, uncertainties=uncertainties)

    async def decode_utterance(self, utterance: Utterance) -> DecodingState:
        if utterance.live:
            audio = await self._live_batcher.submit_item(utterance.samples)
        else:
            (audio,) = await self._executor.run_job(lambda: self._encoder([utterance.samples]))
        stable = self._text_tokenizer.encode(utterance.stable)
        terms = self._text_tokenizer.encode(", ".join(utterance.terms))[:MAX_TERM_TOKENS]
        prefix = [*self._before_terms, *terms, *self._before_audio]
        prompt = [*prefix, *[self._audio_token] * len(audio), *self._after_audio[utterance.lang], *stable]
        token_limit = max(utterance.max_tokens - len(stable), MIN_NEW_TOKENS)
        decoding = DecodingState(
            prompt,
            max_new_tokens=min(token_limit, CONTEXT_TOKENS - len(prompt)),
            stop_tokens=self._stop_tokens,
            hint=self._text_tokenizer.encode(utterance.hint),
            stream="" if utterance.live else utterance.stream,  # Only the prefix is reusable, from any cache.
            batchable=utterance.live,
            embeddings=audio,
            embeddings_start=len(prefix),
        )
        async for _ in self._runner.run_decoding(decoding):
            pass
        return decoding

    async def close(self) -> None:
        await self._runner.close()
