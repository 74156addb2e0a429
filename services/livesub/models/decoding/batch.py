"""The inputs and outputs of one forward pass over several sequences, packed into one row of tokens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from livesub.models.decoding.decoding_state import AttentionWeights
from livesub.models.decoding.kv_cache import CacheMove, KVCache

MAX_TOKENS, MAX_LOGIT_ROWS = 2048, 256  # Per pass.


@dataclass(eq=False)
class SequenceInput:
    cache: KVCache
    tokens: list[int]
    positions: list[int]  # Ascending.
    logit_indices: Sequence[int]  # Into `tokens`, ascending.
    move: CacheMove | None = None  # Applied before the pass.
    embeddings: torch.Tensor | None = None  # Replace those of the tokens from index `embeddings_start` on.
    embeddings_start: int = 0
    repetition_penalty: float = 1.0
    seen_tokens: NDArray[np.int64] | None = None  # [logit row, position]; None if there is no penalty.
    captures_attention: bool = False
    batchable: bool = True


class SequenceOutput(NamedTuple):
    """Per logit row. `attention` is [row, head, key], and is valid until the next pass."""

    tokens: list[int]
    log_probs: list[float]
    attention: AttentionWeights | None


class Batch:
    def __init__(self) -> None:
        self.sequences: list[SequenceInput] = []
        self.token_spans: list[slice] = []
        self.row_spans: list[slice] = []
        self.columns: dict[str, list[int]] = defaultdict(list)  # Integer inputs, per token or per logit row.
        self.embeddings: list[torch.Tensor] = []
        self.token_count = self.row_count = self.embedding_count = 0

    def can_add_sequence(self, sequence: SequenceInput) -> bool:
        return not self.sequences or (
            sequence.batchable
            and self.sequences[0].batchable
            and self.token_count + len(sequence.tokens) <= MAX_TOKENS
            and self.row_count + len(sequence.logit_indices) <= MAX_LOGIT_ROWS
        )

    def add_sequence(self, sequence: SequenceInput) -> None:
        embedding_numbers = [0] * len(sequence.tokens)  # A 1-based index into the embeddings, or 0 for none.
        if sequence.embeddings is not None:
            start, count = sequence.embeddings_start, len(sequence.embeddings)
            embedding_numbers[start : start + count] = range(self.embedding_count + 1, self.embedding_count + count + 1)
            self.embeddings.append(sequence.embeddings)
            self.embedding_count += count
        self.columns["embedding_numbers"] += embedding_numbers
        self.columns["tokens"] += sequence.tokens
        self.columns["positions"] += sequence.positions
        self.columns["logit_indices"] += [self.token_count + index for index in sequence.logit_indices]
        self.columns["row_positions"] += [sequence.positions[index] for index in sequence.logit_indices]
        self.sequences.append(sequence)
        self.token_spans.append(slice(self.token_count, self.token_count + len(sequence.tokens)))
        self.row_spans.append(slice(self.row_count, self.row_count + len(sequence.logit_indices)))
        self.token_count, self.row_count = self.token_spans[-1].stop, self.row_spans[-1].stop


def split_into_batches(sequences: Iterable[SequenceInput]) -> Iterator[Batch]:
    """Keep the order of `sequences`."""
    batch = Batch()
    for sequence in sequences:
        if not batch.can_add_sequence(sequence):
            yield batch
            batch = Batch()
        batch.add_sequence(sequence)
    if batch.sequences:
        yield batch
