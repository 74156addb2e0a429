"""The audio encoder and the tokenizer that Qwen3-ASR and Qwen3-ForcedAligner share.

transformers' tower pads every clip to the longest, and in each layer loops over attention windows after a
host sync. Here clips are concatenated in blocks of one second, and one mask separates their windows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import Tokenizer
from torch.nn.functional import gelu, scaled_dot_product_attention
from transformers.audio_utils import mel_filter_bank

from livesub.messages.audio import SAMPLE_RATE, Samples
from livesub.models.accel.cuda_graphs import CudaGraphCache

FFT_SIZE, HOP_LENGTH, MIN_SAMPLES = 400, 160, 8000  # Samples.
FRAMES_PER_TOKEN = 8
MAX_BLOCKS_PER_PASS = 128  # The attention mask is quadratic in this.


def round_up_size(count: int) -> int:
    """Round up to 1, 2, 3, 4, 6, 8, 12...: each distinct shape needs its clip_span CUDA graph."""
    step = 1 << max(0, count.bit_length() - 2)
    return -(-count // step) * step


def list_padded_sizes(max_count: int) -> list[int]:
    """Return the results of `round_up_size` up to `max_count`, in descending order."""
    return sorted({round_up_size(count) for count in range(1, max_count + 1)}, reverse=True)


def build_additive_mask(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return [1, 1, query, key], so that no layer has to convert a boolean mask."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[None, None]


class AudioEncoder:
    """Runs the audio tower and the projector of a transformers `Qwen3ASRModel`."""

    def __init__(self, model: Any) -> None:
        self._tower, self._projector = model.audio_tower, model.multi_modal_projector
        config, weight = self._tower.config, self._tower.conv2d1.weight
        self._device, self._dtype = weight.device, weight.dtype
        self._block_frames: int = 2 * config.n_window
        self._block_tokens: int = math.ceil(self._block_frames / FRAMES_PER_TOKEN)
        self._window_blocks = config.n_window_infer // self._block_frames
        bins = FFT_SIZE // 2 + 1
        # The Fourier transform as a matrix: cuFFT would make a plan for each number of frames.
        fourier = torch.fft.rfft(torch.hann_window(FFT_SIZE, dtype=torch.float64).diag())
        self._fourier = torch.cat([fourier.real, fourier.imag], 1).to(self._device, torch.float32)
        filters = mel_filter_bank(
            bins, config.num_mel_bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE, norm="slaney", mel_scale="slaney"
        )
        self._filters = torch.tensor(filters).repeat(2, 1).to(self._device, torch.float32)
        self.encode_blocks = CudaGraphCache(self._run_tower)

    def capture_graphs(self) -> None:
        clips = (
            np.zeros(count * self._block_frames * HOP_LENGTH, np.float32)
            for count in list_padded_sizes(MAX_BLOCKS_PER_PASS)
        )
        self.encode_blocks.capture_graphs(self.pack_clips([clip])[:2] for clip in clips)

    @torch.inference_mode()
    def __call__(self, clips: Sequence[Samples]) -> list[torch.Tensor]:
        """Return each clip's embeddings [token, hidden], 13 tokens per second."""
        embeddings = []
        for part in self.split_into_passes(clips):
            blocks, layout, spans = self.pack_clips(clips[part])
            encoded = self.encode_blocks(blocks, layout)
            embeddings += [encoded[span] for span in spans]
        return embeddings

    def split_into_passes(self, clips: Sequence[Samples]) -> Iterator[slice]:
        """Yield ranges of `clips` that have at most `MAX_BLOCKS_PER_PASS` blocks."""
        start = blocks = 0
        for index, clip in enumerate(clips):
            blocks += (clip_blocks := self._count_blocks(clip))
            if blocks > MAX_BLOCKS_PER_PASS and index > start:
                yield slice(start, index)
                start, blocks = index, clip_blocks
        yield slice(start, len(clips))

    def pack_clips(self, clips: Sequence[Samples]) -> tuple[torch.Tensor, torch.Tensor, list[slice]]:
        """Return samples [block, sample], each block's clip, window and frame count, and each clip's output rows."""
        stride, counts = self._block_frames * HOP_LENGTH, [self._count_blocks(clip) for clip in clips]
        blocks = np.zeros((round_up_size(sum(counts)), stride + FFT_SIZE - HOP_LENGTH), np.float32)
        layout = np.tile([[-1], [-1], [0]], len(blocks))
        spans, start = [], 0
        for clip, count in zip(clips, counts, strict=True):
            clip_span, index = slice(start, start + count), np.arange(count)
            blocks[clip_span] = sliding_window_view(_pad_reflected(clip, count * stride), blocks.shape[1])[::stride]
            frames = np.minimum(_count_frames(clip) - index * self._block_frames, self._block_frames)
            layout[0, clip_span], layout[1, clip_span], layout[2, clip_span] = (
                start,
                start + index - index % self._window_blocks,
                frames,
            )
            spans.append(slice(start * self._block_tokens, start * self._block_tokens + self.count_tokens(clip)))
            start += count
        return torch.from_numpy(blocks).to(self._device), torch.from_numpy(layout).to(self._device), spans

    def compute_log_mel(self, blocks: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
        """Return [block, mel bin, frame], equal to the processor's features of each single clip."""
        clips, _, frames = layout
        power = (blocks.unfold(1, FFT_SIZE, HOP_LENGTH) @ self._fourier).square() @ self._filters
        padding = (torch.arange(self._block_frames, device=self._device) >= frames[:, None])[..., None]
        levels = power.masked_fill(padding, 0).clamp_min(1e-10).log10()
        maxima = torch.where(clips[:, None] == clips, levels.amax((1, 2)), -torch.inf).amax(1)
        return ((levels.maximum(maxima[:, None, None] - 8) + 4) / 4).masked_fill(padding, 0).transpose(1, 2)

    def _run_tower(self, blocks: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
        """Return [token, hidden] with padding. There is no host sync, and all shapes depend only on the block count."""
        tower, (_, windows, frames) = self._tower, layout
        hidden = self.compute_log_mel(blocks, layout)[:, None].to(self._dtype)
        for convolution in (tower.conv2d1, tower.conv2d2, tower.conv2d3):
            hidden = gelu(convolution(hidden))
        hidden = tower.conv_out(hidden.permute(0, 3, 1, 2).flatten(2))
        hidden = (hidden + tower.positional_embedding(self._block_tokens).to(self._dtype)).flatten(0, 1)
        first_frames = torch.arange(0, self._block_frames, FRAMES_PER_TOKEN, device=self._device)
        token_windows = torch.where(first_frames < frames[:, None], windows[:, None], -1).flatten()
        mask = build_additive_mask(token_windows[:, None] == token_windows, self._dtype)
        for layer in tower.layers:
            hidden = hidden + _compute_attention(layer.self_attn, layer.self_attn_layer_norm(hidden), mask)
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        projected: torch.Tensor = self._projector(tower.ln_post(hidden))
        return projected

    def count_tokens(self, clip: Samples) -> int:
        block_count, frame_count = divmod(_count_frames(clip), self._block_frames)
        return block_count * self._block_tokens + math.ceil(frame_count / FRAMES_PER_TOKEN)

    def _count_blocks(self, clip: Samples) -> int:
        return math.ceil(_count_frames(clip) / self._block_frames)


def _count_frames(clip: Samples) -> int:
    return max(len(clip), MIN_SAMPLES) // HOP_LENGTH


def _pad_reflected(clip: Samples, length: int) -> Samples:
    """Reflect `clip` at both ends, as `torch.stft` does, in a buffer that holds the frames of `length` samples."""
    edge = FFT_SIZE // 2
    end = edge + max(len(clip), MIN_SAMPLES)
    padded = np.zeros(length + FFT_SIZE + HOP_LENGTH, np.float32)
    padded[edge : edge + len(clip)] = clip
    padded[:edge] = padded[2 * edge : edge : -1]
    padded[end : end + edge] = padded[end - 2 : end - 2 - edge : -1]
    return padded


def _compute_attention(attention: Any, hidden: torch.Tensor, mask: torch.Tensor) -> Any:
    query, key, value = (
        project(hidden).view(1, len(hidden), attention.num_heads, -1).transpose(1, 2)
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    mixed = scaled_dot_product_attention(query, key, value, mask)
    return attention.out_proj(mixed.transpose(1, 2).reshape(hidden.shape))


class TextOnlyTokenizer:
    """A tokenizer that neither encodes text as a special token nor decodes special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        full = tokenizer.backend_tokenizer
        self._special_tokens = frozenset(tokenizer.get_added_vocab().values())
        self._tokenizer = plain = Tokenizer(full.model)
        plain.normalizer, plain.pre_tokenizer, plain.decoder = (full.normalizer, full.pre_tokenizer, full.decoder)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """Omit incomplete characters."""
        text: str = self._tokenizer.decode([token for token in tokens if token not in self._special_tokens])
        return text.replace("\ufffd", "")
