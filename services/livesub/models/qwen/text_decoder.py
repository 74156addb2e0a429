"""The text decoder of Qwen3-ASR and Qwen3-ForcedAligner, in the form that the decoding engine expects."""

from typing import Any

import torch
from transformers import Qwen3ForCausalLM

from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from livesub.models.model_loader import MODEL_LOAD_LOCK


def extract_text_decoder(model: Any, output_layer: torch.nn.Module) -> Any:
    """Return a causal LM that shares the weights of `model`, whose own `forward` then no longer works."""
    language_model = model.model.language_model
    language_model.set_attn_implementation(PACKED_ATTENTION)
    with MODEL_LOAD_LOCK, torch.device("meta"):
        decoder = Qwen3ForCausalLM(language_model.config)
    decoder.model, decoder.lm_head = language_model, output_layer
    return decoder.eval()
