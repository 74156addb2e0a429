"""Starts the vLLM engine for tests, and computes the eager results that it must match."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from livesub.config.settings import Settings
from livesub.models.decoding.decoding_state import DecodingState
from livesub.models.hardware_config import HardwareConfig
from livesub.mt_engine.vllm.engine import VllmEngine
from tests.support import tiny_models
from tests.support.tiny_models import HEADS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_LENGTH = 128
HAS_GPU = torch.cuda.is_available()
HARDWARE = HardwareConfig("cuda" if HAS_GPU else "cpu", "float32")

SHIM_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM disables Triton unless this is set and empty.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
SHIM_ARGUMENTS = {
    "worker_cls": "cpu_shim.CpuWorker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}


class SpyEngine(VllmEngine):
    """The real engine, with a log of the scheduler's steps. Without a GPU it uses the CPU shim."""

    def __init__(self, log_path, *arguments, **overrides):
        self._log_path = log_path
        log_path.touch()
        python_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = {"SPY_LOG": str(log_path), "PYTHONPATH": python_path} | ({} if HAS_GPU else SHIM_ENVIRONMENT)
        defaults = {"scheduler_cls": "spy_scheduler.SpyScheduler", "block_size": 32}
        with patch.dict(os.environ, environment):
            super().__init__(*arguments, **defaults | ({} if HAS_GPU else SHIM_ARGUMENTS) | overrides)

    def read_new_steps(self):
        lines = self._log_path.read_text().splitlines()
        self._log_path.write_text("")
        return [json.loads(line) for line in lines]


def start_engine(log_path, directory, heads, **overrides):
    return SpyEngine(log_path, directory, heads, HARDWARE, Settings(cache_slots=4), CONTEXT_LENGTH, **overrides)


def save_tiny_gemma(directory):
    """The checkpoint is multimodal, like the real one."""
    torch.manual_seed(0)
    text = tiny_models.build_config("gemma4", tie_word_embeddings=False)
    vision = transformers.Gemma4VisionConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        position_embedding_size=16,
    )
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    transformers.Gemma4ForConditionalGeneration(config).save_pretrained(directory)
    return directory


def create_state(prompt, max_new_tokens=6, stop_tokens=(), **options):
    defaults = {"heads": HEADS, "source_span": slice(3, len(prompt) - 2)}
    return DecodingState(prompt, max_new_tokens, frozenset(stop_tokens), **defaults | options)


@torch.no_grad()
def generate_reference(eager_model, prompt, token_count, **options):
    tokens = torch.tensor([prompt])
    options |= {"max_new_tokens": token_count, "do_sample": False, "eos_token_id": None}
    return eager_model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()


@torch.no_grad()
def assert_matches_eager(eager_model, state):
    """Compare tokens, log-probabilities and attention, including a stop token's row. Print the largest difference."""
    start, token_count = len(state.prompt) - 1, len(state.output)
    expected = eager_model(torch.tensor([state.prompt + state.output]), output_attentions=True)
    log_probs, tokens = expected.logits[0, start : start + token_count].log_softmax(-1).max(-1)
    assert state.output == tokens.tolist()
    np.testing.assert_allclose(state.log_probs, log_probs, atol=5e-3)
    positions = slice(start, start + token_count + state.stopped)
    rows = [expected.attentions[layer][0, head, positions, state.source_span] for layer, head in state.heads]
    actual_rows, expected_rows = np.stack(state.attention_rows), torch.stack(rows, 1).numpy()
    np.testing.assert_allclose(actual_rows, expected_rows, rtol=0, atol=1e-3)
    print(f"slice difference {np.abs(actual_rows - expected_rows).max():.1e}")
