"""Models with the published dimensions and random weights, built on the GPU in bfloat16."""

import zlib
from typing import Any

import torch
import transformers

from livesub.models.hardware_config import HardwareConfig
from tests.support import tiny_qwen

HARDWARE = HardwareConfig("cuda", "bfloat16")
GEMMA_HEADS = [(11, 3), (6, 5), (17, 3), (20, 0), (5, 0), (11, 2), (10, 0), (10, 4)]
GEMMA_PENALTY = 1.05
GEMMA_CONFIG = {
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size": 2560,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 10240,
    "num_hidden_layers": 42,
    "num_kv_shared_layers": 18,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "final_logit_softcapping": 30.0,
}


def build_model(model_class: Any, config: Any, **options: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return model_class._from_config(config, dtype=torch.bfloat16, **options).eval().requires_grad_(False)


def build_gemma(attention: str) -> Any:
    """Return Gemma-4 E4B's text model."""
    config = transformers.Gemma4TextConfig(**GEMMA_CONFIG)
    model = build_model(transformers.Gemma4ForCausalLM, config, attn_implementation=attention)
    # Gemma-4 learns its attention scale in these weights. At their initial value of 1, rounding decides the attention.
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.fill_(2 * layer.self_attn.head_dim**-0.5)
    return model


def hash_words(words: list[str]) -> list[int]:
    """Replace a tokenizer."""
    return [zlib.crc32(word.encode()) % 100_000 for word in words]


def build_qwen_recogniser() -> Any:
    """Return Qwen3-ASR-1.7B."""
    config = _build_qwen_config(2048, 151936, tie_word_embeddings=True)
    return build_model(transformers.Qwen3ASRForConditionalGeneration, config)


def build_qwen_aligner() -> Any:
    """Return Qwen3-ForcedAligner-0.6B."""
    config = _build_qwen_config(1024, 152064, tie_word_embeddings=False, num_labels=5000)
    return build_model(transformers.Qwen3ASRForTokenClassification, config)


def _build_qwen_config(hidden_size: int, vocab_size: int, **options: Any) -> Any:
    audio_config = {
        "model_type": "qwen3_asr_encoder",
        "d_model": 1024,
        "encoder_layers": 24,
        "encoder_attention_heads": 16,
        "encoder_ffn_dim": 4096,
        "output_dim": hidden_size,
        "num_mel_bins": 128,
        "downsample_hidden_size": 480,
        "n_window": 50,
        "n_window_infer": 800,
    }
    text_config = {
        "model_type": "qwen3",
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": options["tie_word_embeddings"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
    }
    options |= tiny_qwen.get_token_ids()
    return transformers.Qwen3ASRConfig(audio_config=audio_config, text_config=text_config, **options)
