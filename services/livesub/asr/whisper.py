"""Whisper, with the encoder restricted to a short audio window."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import gelu, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoFeatureExtractor, AutoTokenizer, WhisperForConditionalGeneration

from livesub.asr.biasing import transcribe_with_biasing
from livesub.asr.recogniser import (
    Hypothesis,
    Utterance,
    build_words,
    compute_uncertainties,
    map_tokens_to_words,
)
from livesub.messages.attention_slices import pack_attention
from livesub.messages.audio import SAMPLE_RATE, Samples
from livesub.models.decoding.decoding_state import DecodingState
from livesub.models.decoding.incremental_detokenizer import IncrementalDetokenizer
from livesub.models.decoding.seq2seq_runner import SEQ2SEQ_ATTENTION, Seq2SeqRunner
from livesub.models.decoding.whisper_batch_runner import WhisperBatchRunner
from livesub.models.hardware_config import HardwareConfig
from livesub.models.model_loader import MODEL_LOAD_LOCK
from livesub.runtime.thread_executor import Batcher
from livesub.text.words import is_spaceless

FRAME_SAMPLES = 320
# Silent frames after the audio. With fewer, the large models return nonsense.
MARGIN_FRAMES, LARGE_MODEL_MARGIN_FRAMES, LARGE_MODEL_WIDTH = 25, 100, 1024
# Whisper was trained on 30 s windows, and repeats itself on shorter input. Most of that window would be padding,
# which is approximated by this many evenly spaced frames, each with an attention bias that increases its weight.
PADDING_FRAMES = 48
MAX_CONTEXT_TOKENS = 112
MAX_TERM_TOKENS = 24
MAX_BATCH_SIZE = 32
MEL_LENGTH_STEP = 256  # On a GPU, cuDNN plans a convolution for each new length.
MIN_END_PROBABILITY = 0.85
MIN_PEAK = 0.25  # Quieter audio is amplified to this peak.
_LANGUAGE_CODES = {"jv": "jw", "nb": "no", "fil": "tl"}  # Where Whisper's differ from ISO 639.
_ISO_CODES = {"jw": "jv"}
_INITIAL_PROMPTS = {"zh": "这段话用简体字记录。"}  # Without it, Whisper often outputs Traditional Chinese.

type EncoderOutput = tuple[torch.Tensor, torch.Tensor]


class WhisperRecogniser:
    window_ms = 3000

    def __init__(self, name: str, directory: Path, hardware: HardwareConfig) -> None:
        self.name = name
        self.model = hardware.load_model(
            WhisperForConditionalGeneration, directory, attn_implementation=SEQ2SEQ_ATTENTION
        )
        with MODEL_LOAD_LOCK:
            self._tokenizer = AutoTokenizer.from_pretrained(directory)
            self._feature_extractor = AutoFeatureExtractor.from_pretrained(directory)
        self._detokenizer = IncrementalDetokenizer(self._tokenizer)
        self._config = config = self.model.generation_config
        self._heads = [(layer, head) for layer, head in getattr(config, "alignment_heads", [])]
        self.needs_aligner = not self._heads
        # Every token after the end-of-text token is a special token or a timestamp.
        special_tokens = range(config.eos_token_id + 1, self.model.config.vocab_size)
        self._suppressed_tokens = [*config.suppress_tokens, *special_tokens]
        self._executor = hardware.create_executor(name)
        # On a CPU, the padding of a batch would cost more than batching saves.
        self.batches_live_requests = hardware.device == "cuda"
        self._live_batcher = Batcher(self._transcribe_batch, self._executor, max_batch_size=MAX_BATCH_SIZE)

    def supports_language(self, lang: str) -> bool:
        return _format_language_token(lang) in self._config.lang_to_id if self._config.is_multilingual else lang == "en"

    async def detect_language(self, samples: Samples) -> dict[str, float]:
        def compute_probabilities() -> dict[str, float]:
            (encoded, bias), state = self.encode_audio([samples]), DecodingState([], 0, frozenset())
            return self._compute_language_probabilities(Seq2SeqRunner(self.model, encoded, state), bias)

        return await self._executor.run_job(compute_probabilities)

    def _compute_language_probabilities(self, runner: Seq2SeqRunner, bias: torch.Tensor) -> dict[str, float]:
        if not self._config.is_multilingual:
            return {"en": 1.0}
        logits, tokens = runner.compute_first_logits(self._config.decoder_start_token_id, bias), self._config.lang_to_id
        codes = [_ISO_CODES.get(name.strip("<|>"), name.strip("<|>")) for name in tokens]
        return dict(zip(codes, logits[list(tokens.values())].float().softmax(0).tolist(), strict=True))

    async def transcribe_utterance(self, utterance: Utterance) -> Hypothesis:
        if utterance.live and self.batches_live_requests:
            return await transcribe_with_biasing(utterance, self._live_batcher.submit_item)
        encode = functools.cache(lambda: self.encode_audio([utterance.samples]))

        def transcribe(attempt: Utterance) -> Hypothesis:
            state, probability = self.decode_utterance(attempt, encode())
            return replace(self._build_hypothesis(attempt, state), language_probability=probability)

        return await transcribe_with_biasing(
            utterance, lambda attempt: self._executor.run_job(lambda: transcribe(attempt))
        )

    @torch.inference_mode()
    def _transcribe_batch(self, utterances: list[Utterance]) -> list[Hypothesis]:
        states = [self.create_state(utterance) for utterance in utterances]
        encoded, bias = self.encode_audio([utterance.samples for utterance in utterances])
        runner = WhisperBatchRunner(self.model, encoded, states, self._suppressed_tokens, bias)
        while not all(state.finished for state in states):
            runner.run_pass()
        return list(map(self._build_hypothesis, utterances, states))

    def _build_hypothesis(self, utterance: Utterance, decoding: DecodingState) -> Hypothesis:
        texts: list[str] = []
        self._detokenizer.append_token_texts(texts, decoding.output)
        sample_count = len(utterance.samples) if decoding.stopped else None
        words = build_words(utterance.stable, "".join(texts[decoding.forced_count :]), sample_count)
        log_probs = decoding.log_probs[decoding.forced_count :]
        hypothesis = Hypothesis(
            words,
            uncertainties=compute_uncertainties(texts, decoding.log_probs, words),
            is_end_confident=bool(log_probs) and math.exp(log_probs[-1]) > MIN_END_PROBABILITY,
            mean_log_prob=sum(log_probs) / max(len(log_probs), 1),
        )
        if not self._heads:
            return hypothesis
        row_words = map_tokens_to_words([*texts, ""], words)[: len(decoding.attention_rows)]
        row_count = min(len(row_words), sum(index < len(words) for index in row_words) + 1)
        # DTW needs only the heads' mean, which keeps the message small.
        attention = np.stack(decoding.attention_rows[:row_count])
        attention /= np.linalg.norm(attention, axis=0, keepdims=True) + 1e-9
        attention_slice = pack_attention(list(attention.mean(1, keepdims=True)))
        return replace(hypothesis, attention=attention_slice, row_words=row_words[:row_count])

    @torch.inference_mode()
    def decode_utterance(
        self, utterance: Utterance, encoder_output: EncoderOutput | None = None
    ) -> tuple[DecodingState, float | None]:
        """Also return the probability of the utterance's language, from the frames after its `language_start`."""
        decoding, probability = self.create_state(utterance), None
        encoded, bias = encoder_output or self.encode_audio([utterance.samples])
        runner = Seq2SeqRunner(self.model, encoded, decoding, self._suppressed_tokens, bias)
        if utterance.language_start is not None:
            (masked_bias := bias.clone())[..., : utterance.language_start // FRAME_SAMPLES] = -math.inf
            probabilities = self._compute_language_probabilities(runner, masked_bias)
            probability = probabilities.get(utterance.lang, 1.0)
        while not decoding.finished:
            runner.run_pass()
        return decoding, probability

    def create_state(self, utterance: Utterance) -> DecodingState:
        config = self._config
        context_text = _INITIAL_PROMPTS.get(utterance.lang, "") + utterance.context
        context = self._encode_text(context_text, starts_text=True)[-MAX_CONTEXT_TOKENS:]
        if utterance.terms:
            context = self._encode_text(", ".join(utterance.terms) + ".", starts_text=True)[:MAX_TERM_TOKENS] + context
        prompt = [config.prev_sot_token_id, *context] if context else []
        prompt.append(config.decoder_start_token_id)
        if config.is_multilingual:
            prompt += [config.lang_to_id[_format_language_token(utterance.lang)], config.task_to_id["transcribe"]]
        stable = self._encode_text(utterance.stable, starts_text=True)
        hint = self._encode_text(utterance.hint, starts_text=not stable)
        return DecodingState(
            [*prompt, config.no_timestamps_token_id],
            max_new_tokens=min(
                max(utterance.max_tokens, len(stable) + 8), self.model.config.max_target_positions - len(prompt) - 1
            ),
            stop_tokens=frozenset([config.eos_token_id]),
            hint=stable + hint,
            forced_count=len(stable),
            heads=self._heads,
            source_span=slice(len(utterance.samples) // FRAME_SAMPLES),
        )

    def _encode_text(self, text: str, starts_text: bool) -> list[int]:
        spaced_text = " " + text if starts_text and text and not is_spaceless(text[0]) else text
        return list(self._tokenizer.encode(spaced_text, add_special_tokens=False, split_special_tokens=True))

    @torch.inference_mode()
    def encode_audio(self, clips: Sequence[Samples]) -> EncoderOutput:
        """Return the encoded frames [clip, frame, hidden], and the bias to add to attention over them."""
        encoder = self.model.get_encoder()
        frames, biases = zip(*(self._embed_audio(encoder, samples) for samples in clips), strict=True)
        hidden = pad_sequence(list(frames), batch_first=True)
        bias = pad_sequence(list(biases), batch_first=True, padding_value=-math.inf)[:, None, None]
        for layer in encoder.layers:
            hidden = layer(hidden, None, source_bias=bias)
        return encoder.layer_norm(hidden), bias

    def _embed_audio(self, encoder: Any, samples: Samples) -> EncoderOutput:
        """Return the input of the encoder's layers [frame, hidden], and the attention bias [frame]."""
        window_frames = self.model.config.max_source_positions
        margin_frames = LARGE_MODEL_MARGIN_FRAMES if self.model.config.d_model >= LARGE_MODEL_WIDTH else MARGIN_FRAMES
        audio_frames = min(len(samples) // FRAME_SAMPLES + margin_frames, window_frames - PADDING_FRAMES)
        gain = max(1.0, MIN_PEAK / max(float(np.abs(samples).max()), 1e-4))
        mel = self._feature_extractor(
            samples * gain,
            sampling_rate=SAMPLE_RATE,
            max_length=(audio_frames + 2) * FRAME_SAMPLES,
            return_tensors="pt",
        ).input_features.to(encoder.conv1.weight)
        if mel.is_cuda:  # The extra zeros equal the convolutions' own padding.
            mel = pad(mel, (0, -mel.shape[2] % MEL_LENGTH_STEP))
        frames = gelu(encoder.conv2(gelu(encoder.conv1(mel))))[0].T[: audio_frames + 2]
        # The last two frames are padding and the window's edge.
        frames = frames[[*range(audio_frames), *[-2] * (PADDING_FRAMES - 1), -1]]
        padding_positions = torch.linspace(audio_frames, window_frames - 1, PADDING_FRAMES).round().long()
        positions = torch.cat([torch.arange(audio_frames), padding_positions])
        bias = frames.new_zeros(len(positions))
        bias[audio_frames:] = math.log((window_frames - audio_frames) / PADDING_FRAMES) / 2
        return frames + encoder.embed_positions.weight[positions], bias


def _format_language_token(lang: str) -> str:
    return f"<|{_LANGUAGE_CODES.get(lang, lang)}|>"
