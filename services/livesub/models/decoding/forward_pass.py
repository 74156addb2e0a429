"""Forward passes of a decoder-only model over packed sequences, run eagerly."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from livesub.models.decoding.batch import Batch, SequenceInput, SequenceOutput, split_into_batches
from livesub.models.decoding.decoding_state import Head
from livesub.models.decoding.fused_decoder import FusedDecoder
from livesub.models.decoding.operations import TorchOperations
from livesub.models.decoding.packed_attention import TransformersDecoder
from livesub.models.decoding.sampling import apply_repetition_penalty, select_greedy_tokens


class EagerForwardPass:
    def __init__(self, model: Any, heads: Sequence[Head], context_length: int) -> None:
        decoder_class = FusedDecoder if FusedDecoder.supports_model(model.config) else TransformersDecoder
        self.decoder: FusedDecoder | TransformersDecoder = decoder_class(model, context_length)
        self.layout, self.heads = self.decoder.layout, list(heads)

    def run_sequences(self, sequences: Iterable[SequenceInput]) -> Iterator[SequenceOutput]:
        """Run `sequences` in as few passes as their order allows. Their caches must have enough capacity."""
        for batch in split_into_batches(sequences):
            yield from self.run_batch(batch)

    def run_batch(self, batch: Batch) -> list[SequenceOutput]:
        device = self.layout.template.device
        for sequence in batch.sequences:
            if sequence.move:
                sequence.cache.move_positions(sequence.move)
        inputs = {name: torch.tensor(column, device=device) for name, column in batch.columns.items()}
        if batch.embeddings:
            inputs["embeddings"] = torch.cat(batch.embeddings).to(self.layout.template.dtype)
        operations = TorchOperations(self.layout, inputs, self.heads, batch)
        logits = self.decoder.compute_logits(operations)
        for sequence, rows in zip(batch.sequences, batch.row_spans, strict=True):
            if sequence.seen_tokens is not None:
                seen_tokens = torch.from_numpy(sequence.seen_tokens).to(device)
                apply_repetition_penalty(logits[rows], seen_tokens, sequence.repetition_penalty)
        tokens, log_probs = (result.tolist() for result in select_greedy_tokens(logits))
        return [
            SequenceOutput(
                tokens[rows],
                log_probs[rows],
                torch.stack([captured[head] for head in self.heads], 1).cpu().numpy() if captured else None,
            )
            for rows, captured in zip(batch.row_spans, operations.attention, strict=True)
        ]


@torch.inference_mode()
def create_forward_pass(
    model: Any, heads: Sequence[Head], context_length: int, use_cuda_graphs: bool
) -> EagerForwardPass:
    """Call this on the thread that will run the passes. Triton needs compute capability 8.0."""
    if use_cuda_graphs and model.device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
        from livesub.models.accel.cuda_graph_forward_pass import CudaGraphForwardPass

        return CudaGraphForwardPass(model, heads, context_length)
    return EagerForwardPass(model, heads, context_length)
