"""Conversion between `AttentionSlice` messages and arrays of shape [row, head, column]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from livesub.errors import LivesubError
from livesub.v1.messages_pb2 import AttentionSlice


def pack_attention(rows: Sequence[NDArray[np.float32]]) -> AttentionSlice:
    if not len(rows):
        return AttentionSlice()
    weights = np.asarray(rows, "<f4")
    if not np.isfinite(weights).all():  # A commit rule would silently reject every token.
        raise LivesubError("the model's attention is not finite")
    row_count, head_count, column_count = weights.shape
    return AttentionSlice(rows=row_count, heads=head_count, columns=column_count, weights=weights.tobytes())


def unpack_attention(attention: AttentionSlice) -> NDArray[np.float32]:
    return np.frombuffer(attention.weights, "<f4").reshape(attention.rows, attention.heads, attention.columns)
