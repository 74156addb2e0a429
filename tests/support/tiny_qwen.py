"""Qwen3-ASR and Qwen3-ForcedAligner at a tiny size, with random weights."""

import itertools

import numpy as np
import torch
import transformers
from tokenizers import AddedToken, pre_tokenizers

AUDIO_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *AUDIO_TOKENS.values()]
# Equivalent to the checkpoints' templates for one clip and an empty system turn.
AUDIO = "<|audio_start|><|audio_pad|><|audio_end|>"
RECOGNISER_TEMPLATE = (
    "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n" + AUDIO + "<|im_end|>\n<|im_start|>assistant\n"
    "{% if not add_generation_prompt %}{{ messages[-1].content[0].text }}<|im_end|>\n{% endif %}"
)
ALIGNER_TEMPLATE = AUDIO + "{% for word in messages[0].content[1:] %}{{ word.text }}<timestamp><timestamp>{% endfor %}"

AUDIO_SIZE = {
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "output_dim": 64,
    "downsample_hidden_size": 4,
    "n_window": 50,
    "n_window_infer": 800,
    "initializer_range": 0.2,
}
TEXT_SIZE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}


def build_vocabulary():
    """Return all bytes, and some syllables with a leading space so that random text has words."""
    syllables = list(itertools.product("bdfgklmnprstvz", "aeiou"))
    merges = [("Ġ", first) for first in dict(syllables)] + [("Ġ" + first, second) for first, second in syllables]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    return {token: index for index, token in enumerate(tokens)}, merges


def add_markers(tokenizer):
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, special=False) for text in ("<asr_text>", "<timestamp>")])
    return tokenizer


def build_tokenizer():
    vocab, merges = build_vocabulary()
    return add_markers(transformers.Qwen2Tokenizer(vocab=vocab, merges=merges, extra_special_tokens=AUDIO_TOKENS))


def build_processor(template=RECOGNISER_TEMPLATE):
    return transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(), build_tokenizer(), template)


def get_token_ids():
    """Return the config values that match `build_tokenizer()`."""
    ids = build_tokenizer().get_added_vocab()
    return {
        "audio_token_id": ids["<|audio_pad|>"],
        "timestamp_token_id": ids["<timestamp>"],
        "pad_token_id": ids["<|im_end|>"],
        "eos_token_id": [ids["<|endoftext|>"], ids["<|im_end|>"]],
    }


def _build_config(tied=False, **options):
    """A random model with tied embeddings only repeats its input."""
    return transformers.Qwen3ASRConfig(
        audio_config={"model_type": "qwen3_asr_encoder", **AUDIO_SIZE},
        text_config={
            "model_type": "qwen3",
            "vocab_size": len(build_tokenizer()),
            "tie_word_embeddings": tied,
            **TEXT_SIZE,
        },
        tie_word_embeddings=tied,
        **get_token_ids(),
        **options,
    )


def build_recogniser(tied=False):
    torch.manual_seed(0)
    return _randomize_biases(transformers.Qwen3ASRForConditionalGeneration(_build_config(tied)))


def build_aligner():
    torch.manual_seed(0)
    return _randomize_biases(transformers.Qwen3ASRForTokenClassification(_build_config(num_labels=64)))


def _randomize_biases(model):
    """Zero biases would hide padding errors, and the projector's initial weights are negligible."""
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("bias") or "projector" in name:
            weight.normal_(std=0.1)
    return model.eval()


def save_model(directory, model):
    is_aligner = isinstance(model, transformers.Qwen3ASRForTokenClassification)
    model.save_pretrained(directory)
    build_processor(ALIGNER_TEMPLATE if is_aligner else RECOGNISER_TEMPLATE).save_pretrained(directory)
    return str(directory)


def generate_audio(sample_count, seed=0):
    """Return a frequency-modulated tone with noise, a random gain and one silent interval."""
    rng, time = np.random.default_rng([seed, sample_count]), np.arange(sample_count) / 16000
    tone = np.sin(rng.uniform(500, 5000) * time + 300 * np.sin(3 * time)) + rng.normal(0, 0.05, sample_count)
    return np.float32(tone * 10 ** rng.uniform(-2.5, -0.3) * (np.abs(time - 0.7) > 0.1))
