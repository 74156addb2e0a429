"""The forward pass on a GPU: one CUDA graph for each padded batch size, including the copies to and from the host."""

import bisect
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from livesub.config.settings import get_cache_directory
from livesub.models.accel.cuda_graphs import capture_graphs
from livesub.models.accel.triton_kernels import ADDRESS_UNIT
from livesub.models.accel.triton_operations import TritonOperations, get_attention_tile, move_cached_positions
from livesub.models.decoding.batch import MAX_LOGIT_ROWS, MAX_TOKENS, Batch, SequenceOutput
from livesub.models.decoding.decoding_state import Head
from livesub.models.decoding.forward_pass import EagerForwardPass
from livesub.models.decoding.sampling import apply_repetition_penalty, select_greedy_tokens

TOKEN_COUNTS = (1, 8, 16, 32, 64, *range(128, 1024, 128), *range(1024, MAX_TOKENS + 1, 256))
ROW_COUNTS = (32, 128, MAX_LOGIT_ROWS)
# The rows of the input table. A column of zeros is padding: it reads and writes the start of `origin`.
TOKEN_INPUTS = ("tokens", "embedding_numbers", "positions", "cache_offsets", "capacities")
ROW_INPUTS = (
    "logit_indices",
    "row_positions",
    "row_cache_offsets",
    "row_capacities",
    "row_tile_starts",
    "row_tile_lengths",
)
TILE_INPUTS = ("tile_starts", "tile_lengths")
INPUTS = (*TOKEN_INPUTS, *ROW_INPUTS, *TILE_INPUTS)


def _pad_batch_size(token_count: int, row_count: int) -> tuple[int, int]:
    token_count = TOKEN_COUNTS[bisect.bisect_left(TOKEN_COUNTS, token_count)]
    return token_count, min(token_count, ROW_COUNTS[bisect.bisect_left(ROW_COUNTS, row_count)])


class CudaGraphForwardPass(EagerForwardPass):
    def __init__(self, model: Any, heads: Sequence[Head], context_length: int) -> None:
        super().__init__(model, heads, context_length)
        os.environ.setdefault("TRITON_CACHE_DIR", str(get_cache_directory() / "triton"))
        template = self.layout.template
        self._context_length, (_, self._tile_length) = context_length, get_attention_tile(self.layout)
        self._origin = template.new_zeros(max(spec.head_dim for spec in self.layout.layers))
        self._embeddings = template.new_zeros(MAX_TOKENS, model.config.hidden_size)
        allocate_host_buffer = partial(torch.zeros, device="cpu", pin_memory=template.is_cuda)
        self._table = allocate_host_buffer(len(INPUTS) * MAX_TOKENS, dtype=torch.long)
        self._seen_tokens = allocate_host_buffer(MAX_LOGIT_ROWS, context_length, dtype=torch.int32)
        self._penalties = allocate_host_buffer(MAX_LOGIT_ROWS, 1, dtype=torch.float32)
        self._results = allocate_host_buffer(MAX_LOGIT_ROWS, 2, dtype=torch.float32)  # Token ids are exact in float32.
        self._attention = allocate_host_buffer(MAX_LOGIT_ROWS, len(heads), context_length, dtype=torch.float32)
        # Each torch call releases the GIL, which is slow to reacquire under load, so passes use NumPy views.
        buffers = self._table, self._seen_tokens, self._penalties, self._results, self._attention
        self._arrays = [buffer.numpy() for buffer in buffers]
        sizes = {_pad_batch_size(tokens, rows) for tokens in TOKEN_COUNTS for rows in ROW_COUNTS}
        ordered = sorted(sizes, reverse=True)
        graphs = capture_graphs(partial(self._run_padded_pass, *size) for size in ordered)
        self._graphs = {size: graph for size, (graph, _) in zip(ordered, graphs, strict=True)}

    def run_batch(self, batch: Batch) -> list[SequenceOutput]:
        size = _pad_batch_size(batch.token_count, batch.row_count)
        *_, results, attention = self._arrays
        if moves := self._write_inputs(batch, size[0]):
            move_cached_positions(self.layout, self._origin, torch.tensor(moves, device=self._origin.device))
        if batch.embeddings:
            torch.cat(batch.embeddings, out=self._embeddings[: batch.embedding_count])
        self._graphs[size].replay()
        torch.cuda.current_stream().synchronize()
        tokens, log_probs = results[: batch.row_count, 0].astype(int).tolist(), results[: batch.row_count, 1].tolist()
        return [
            SequenceOutput(
                tokens[rows],
                log_probs[rows],
                attention[rows, :, : sequence.positions[-1] + 1] if sequence.captures_attention else None,
            )
            for sequence, rows in zip(batch.sequences, batch.row_spans, strict=True)
        ]

    def _write_inputs(self, batch: Batch, token_count: int) -> Sequence[tuple[int, ...]]:
        """Fill the host buffers, and return the cache moves."""
        table, seen_tokens, penalties, *_ = self._arrays
        columns: dict[str, list[int]] = {name: [] for name in INPUTS} | batch.columns
        origin, unit, moves = self._origin.data_ptr(), self._origin.itemsize * ADDRESS_UNIT.value, []
        penalties.fill(1)
        for sequence, tokens, rows in zip(batch.sequences, batch.token_spans, batch.row_spans, strict=True):
            offset, capacity = (sequence.cache.buffer.data_ptr() - origin) // unit, sequence.cache.capacity
            for prefix, span in (("", tokens), ("row_", rows)):
                columns[prefix + "cache_offsets"] += [offset] * (span.stop - span.start)
                columns[prefix + "capacities"] += [capacity] * (span.stop - span.start)
                for start in range(span.start, span.stop, self._tile_length):
                    columns[prefix + "tile_starts"].append(start)
                    columns[prefix + "tile_lengths"].append(min(self._tile_length, span.stop - start))
            if sequence.move:
                moves.append((offset, capacity, *sequence.move))
            if (seen := sequence.seen_tokens) is not None:
                seen_tokens[rows, : seen.shape[1]], seen_tokens[rows, seen.shape[1] :] = seen, seen[0, 0]
                penalties[rows] = sequence.repetition_penalty
        table = _view_table(table, token_count)
        table.fill(0)
        for row, name in zip(table, INPUTS, strict=True):
            row[: len(columns[name])] = columns[name]
        return moves

    def _run_padded_pass(self, token_count: int, row_count: int) -> None:
        table, seen_tokens, penalties = (
            buffer.to(self._origin.device, non_blocking=True)
            for buffer in (
                _view_table(self._table, token_count),
                self._seen_tokens[:row_count],
                self._penalties[:row_count],
            )
        )
        # Each sequence has a logit row and at most one partial tile.
        tile_count = min(token_count, token_count // self._tile_length + row_count)
        inputs = {"origin": self._origin, "embeddings": self._embeddings}
        for names, count in ((TOKEN_INPUTS, token_count), (ROW_INPUTS, row_count), (TILE_INPUTS, tile_count)):
            inputs |= {name: table[INPUTS.index(name), :count] for name in names}
        operations = TritonOperations(self.layout, inputs, self.heads, self._context_length)
        logits = self.decoder.compute_logits(operations)
        apply_repetition_penalty(logits, seen_tokens.long(), penalties)
        self._results[:row_count].copy_(torch.stack(select_greedy_tokens(logits), 1), non_blocking=True)
        if self.heads:
            self._attention[:row_count].copy_(operations.attention_logits.softmax(-1), non_blocking=True)


def _view_table[T: (torch.Tensor, np.ndarray)](buffer: T, token_count: int) -> T:
    """Return [input, column], with rows aligned so that Triton compiles each kernel once."""
    return buffer[: len(INPUTS) * max(token_count, 2)].reshape(len(INPUTS), -1)
