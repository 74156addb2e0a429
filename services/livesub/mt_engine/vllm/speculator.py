"""Supplies the previous draft to vLLM as speculative tokens, which change only the number of steps."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from livesub.models.decoding.decoding_state import DecodingState

PADDING_TOKEN = 0  # Speculation has a fixed length, so that a step fits a CUDA graph. This must be a valid token id.


class HintSpeculatorConfig(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__name__}.HintSpeculator"


class HintSpeculator(BaseSpeculator):  # type: ignore[misc]
    """Proposes padding, which `set_speculative_tokens` overwrites once the step's tokens are on the host."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self.num_speculative_steps = config.speculative_config.num_speculative_tokens
        self._device = device

    def propose(self, input_batch: Any, *_: Any, **__: Any) -> torch.Tensor:
        shape = len(input_batch.idx_mapping), self.num_speculative_steps
        return torch.full(shape, PADDING_TOKEN, device=self._device)

    def init_cudagraph_manager(self, mode: Any) -> None:
        """There is no draft model."""

    def capture(self) -> None:
        """There is no draft model."""


@torch.inference_mode()
def set_speculative_tokens(model_runner: Any, decodings: Mapping[str, DecodingState]) -> None:
    """Set the tokens that the next step verifies. `decodings` is keyed by vLLM's request id."""
    states, vocabulary = model_runner.req_states, range(model_runner.vocab_size)
    width = states.draft_tokens.shape[1]
    rows = {}
    for vllm_id, decoding in decodings.items():
        decoding.prepare_next_pass()
        if tokens := [token if token in vocabulary else PADDING_TOKEN for token in decoding.speculative_tokens[:width]]:
            rows[states.req_id_to_index[vllm_id]] = tokens + [PADDING_TOKEN] * (width - len(tokens))
    if rows:
        states.draft_tokens[list(rows)] = states.draft_tokens.new_tensor(list(rows.values()))
