"""The input of a commit rule."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from livesub.messages.attention_slices import unpack_attention
from livesub.v1.messages_pb2 import Draft


@dataclass(frozen=True)
class DraftView:
    texts: list[str]  # Per token.
    log_probs: list[float]
    # [token, head, column], for the query that the heads were calibrated with. The last token's row may be missing.
    attention: NDArray[np.float32]
    column_words: NDArray[np.intp]
    column_is_punctuation: NDArray[np.bool_]
    source: list[str]  # Words.
    previous_text: str  # The uncommitted text of the previous draft.
    max_source_index: int  # The last source word that the accepted text attends to.
    is_complete: bool
    min_source_attention: float = 0

    @classmethod
    def from_draft(cls, draft: Draft, source: list[str], previous_text: str = "", max_source_index: int = 0) -> Self:
        first_row = int(draft.own_query)
        return cls(
            [token.text for token in draft.tokens],
            [token.log_prob for token in draft.tokens],
            unpack_attention(draft.attention)[first_row : first_row + len(draft.tokens)],
            np.array(draft.column_words, np.intp),
            np.array(draft.column_is_punctuation, np.bool_),
            source,
            previous_text,
            max_source_index,
            draft.end != Draft.GROWING,
            draft.min_source_attention,
        )

    def compute_word_mass(self) -> NDArray[np.float32]:
        """Return the heads' mean attention as [token, source word], normalised over the source."""
        if not self.attention.size:
            return np.zeros((0, len(self.source)), np.float32)
        column_to_word = (self.column_words[:, None] == np.arange(len(self.source))).astype(np.float32)
        mass: NDArray[np.float32] = self.attention.mean(1) @ column_to_word
        mass /= np.maximum(mass.sum(1, keepdims=True), 1e-9)
        return mass

    def find_source_indices(self) -> list[int]:
        """Return, per attention row, the index of the source word with the most attention."""
        return [int(index) for index in self.compute_word_mass().argmax(1)]
