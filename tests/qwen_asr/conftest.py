"""Tiny random checkpoints in Qwen's original layout."""

import json

import pytest
import torch
import transformers
from qwen_asr.core.transformers_backend import Qwen3ASRConfig, Qwen3ASRForConditionalGeneration, Qwen3ASRProcessor

from tests.support import tiny_qwen


def save_checkpoint(directory, languages, **thinker_config):
    vocab, merges = tiny_qwen.build_vocabulary()
    (directory / "vocab.json").write_text(json.dumps(vocab))
    (directory / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    tokenizer = tiny_qwen.add_markers(
        transformers.Qwen2TokenizerFast(
            str(directory / "vocab.json"), str(directory / "merges.txt"), extra_special_tokens=tiny_qwen.AUDIO_TOKENS
        )
    )
    ids = tokenizer.get_added_vocab()
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    thinker_config |= {
        "audio_config": tiny_qwen.AUDIO_SIZE,
        "text_config": {"vocab_size": len(tokenizer), "rope_scaling": rope, **tiny_qwen.TEXT_SIZE},
        "audio_token_id": ids["<|audio_pad|>"],
        "initializer_range": 0.2,
    }
    timing = {"timestamp_token_id": ids["<timestamp>"], "timestamp_segment_time": 80}
    torch.manual_seed(0)
    model = Qwen3ASRForConditionalGeneration(Qwen3ASRConfig(thinker_config, languages, **timing))
    if "classify_num" not in thinker_config:
        model.thinker.lm_head.weight.data[:256] = 0  # Suppress single-byte tokens, so that the output has words.
    model.save_pretrained(directory)
    features = transformers.WhisperFeatureExtractor(feature_size=128)
    Qwen3ASRProcessor(features, tokenizer, tiny_qwen.RECOGNISER_TEMPLATE).save_pretrained(directory)
    # save_pretrained writes the class's model type, but the official aligner checkpoint has a different one.
    config = json.loads((directory / "config.json").read_text())
    config["thinker_config"]["model_type"] = thinker_config.get("model_type", "qwen3_asr")
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory):
    return {
        "asr_model": save_checkpoint(tmp_path_factory.mktemp("asr"), ["English"]),
        "aligner_model": save_checkpoint(
            tmp_path_factory.mktemp("aligner"),
            ["English", "Chinese", "Japanese", "Korean"],
            model_type="qwen3_forced_aligner",
            classify_num=40,
        ),
    }
