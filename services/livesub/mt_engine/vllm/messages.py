"""The messages between `VllmEngine` and its child process, pickled over a private socket pair."""

import textwrap
from dataclasses import dataclass
from typing import Any, Self

from livesub.models.decoding.decoding_state import AttentionWeights, DecodingState


@dataclass(frozen=True)
class EngineRequest:
    request_id: int
    decoding: DecodingState | None  # None cancels the request.


@dataclass(frozen=True)
class StepOutput:
    """What one step generated for one request."""

    tokens: list[int]
    log_probs: list[float]
    attention: AttentionWeights | None  # [token, head, key]

    def update_decoding(self, decoding: DecodingState) -> None:
        # vLLM has already verified the speculative tokens, so each token is accepted as a separate pass.
        for index, (token, log_prob) in enumerate(zip(self.tokens, self.log_probs, strict=True)):
            if not decoding.finished:
                decoding.accept_tokens([token], [log_prob], None if self.attention is None else self.attention[[index]])


@dataclass(frozen=True)
class RequestFailure:
    reason: str

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        return cls(textwrap.shorten(str(error), 300) or type(error).__name__)


type EngineArguments = dict[str, Any]  # Keyword arguments of vLLM's EngineArgs: the first message to the child.
type StepOutputs = dict[int, StepOutput | RequestFailure]  # By request id. The first, empty one signals readiness.
