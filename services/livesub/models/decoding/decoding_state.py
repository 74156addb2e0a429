"""Greedy decoding with speculative tokens, shared by the recognisers and the translators.

A runner feeds the result of `prepare_next_pass` to its model, and passes the tokens predicted at the last
`logit_row_count` positions to `accept_tokens`. Speculative tokens change only the number of passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from livesub.errors import LivesubError

type Head = tuple[int, int]  # Layer index, head index.
type AttentionWeights = NDArray[np.float32]

MAX_SPECULATIVE_TOKENS = 127
MAX_NGRAM_SIZE = 3  # The longest output suffix that is searched for in the hint.


@dataclass(eq=False)
class DecodingState:
    prompt: list[int]
    max_new_tokens: int
    stop_tokens: frozenset[int]
    hint: list[int] = field(default_factory=list)  # The expected output.
    forced_count: int = 0  # The number of leading `hint` tokens that override the model's predictions.
    repetition_penalty: float = 1.0
    heads: Sequence[Head] = ()
    source_span: slice = field(default_factory=lambda: slice(None))  # The key positions whose attention is kept.
    stream: str = ""  # Requests of one stream reuse one KV cache. Requests without a stream use any idle cache.
    # Allows sharing a pass with other requests and copying their cached prefixes. Both change the rounding.
    batchable: bool = False
    embeddings: Any = None  # A tensor [position, hidden] that replaces the prompt's from `embeddings_start` on.
    embeddings_start: int = -1
    # An approximation: cached tokens after `source_span` are moved, not recomputed, when the source changes, except
    # for the last `refresh_count` (at least 1) of the prompt. None is exact.
    refresh_count: int | None = None
    # Maps (output, remainder of the hint) to the speculative tokens. Called before each pass, on the model's thread.
    propose_tokens: Callable[[list[int], list[int]], list[int]] | None = None

    output: list[int] = field(default_factory=list, init=False)
    log_probs: list[float] = field(default_factory=list, init=False)
    # Row i, [head, source position], belongs to the query that predicted output token i, or the stop token.
    attention_rows: list[AttentionWeights] = field(default_factory=list, init=False)
    stopped: bool = field(default=False, init=False)
    cached_length: int = field(default=0, init=False)  # The number of leading positions in the runner's KV cache.
    speculative_tokens: list[int] = field(default_factory=list, init=False)

    def __getstate__(self) -> dict[str, Any]:
        """A callback cannot be pickled for vLLM's process, which therefore speculates from `hint` only."""
        return vars(self) | {"propose_tokens": None}

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.output) >= self.max_new_tokens

    @property
    def logit_row_count(self) -> int:
        return len(self.speculative_tokens) + 1

    @property
    def forced_row_count(self) -> int:
        """The number of leading logit rows whose predictions are not needed. The last row always is."""
        return min(max(0, self.forced_count - len(self.output)), len(self.speculative_tokens))

    def check_context_length(self, context_length: int) -> None:
        if (length := len(self.prompt) + self.max_new_tokens) > context_length:
            raise LivesubError(f"{length} tokens are over the context limit of {context_length}")

    def prepare_next_pass(self) -> list[int]:
        """Return the tokens to feed from position `cached_length`: the known ones, then the speculative ones."""
        proposal = self._find_hint_remainder()
        if self.propose_tokens:
            proposal = self.propose_tokens(self.output, proposal)
        self.speculative_tokens = proposal[: min(self.max_new_tokens - len(self.output) - 1, MAX_SPECULATIVE_TOKENS)]
        return (self.prompt + self.output)[self.cached_length :] + self.speculative_tokens

    def build_seen_tokens(self) -> NDArray[np.int64]:
        """Return the tokens [logit row, position] that precede each prediction, padded with the first token."""
        tokens = np.array(self.prompt + self.output + self.speculative_tokens)
        positions = np.arange(len(tokens))
        return np.where(positions <= positions[-self.logit_row_count :, None], tokens, tokens[0])

    def accept_tokens(
        self, predictions: Sequence[int], log_probs: Sequence[float], attention: AttentionWeights | None
    ) -> None:
        """Append `predictions` up to the first that was not speculated. `attention` is [prediction, head, key]."""
        for index, prediction in enumerate(predictions):
            position = len(self.output)
            token = self.hint[position] if position < self.forced_count else prediction
            self.cached_length = len(self.prompt) + position
            if attention is not None:
                self.attention_rows.append(attention[index, :, self.source_span])
            if token in self.stop_tokens:
                self.stopped = True
                return
            self.output.append(token)
            self.log_probs.append(log_probs[index])
            if self.speculative_tokens[index : index + 1] != [token]:
                return

    def _find_hint_remainder(self) -> list[int]:
        if self.hint[: len(self.output)] == self.output:
            return self.hint[len(self.output) :]
        # After a mismatch, resume at the nearest occurrence of the output's last n-gram.
        for size in range(min(MAX_NGRAM_SIZE, len(self.output)), 0, -1):
            ngram = self.output[-size:]
            ends = [end for end in range(size, len(self.hint) + 1) if self.hint[end - size : end] == ngram]
            if ends:
                return self.hint[min(ends, key=lambda end: abs(end - len(self.output))) :]
        return []
