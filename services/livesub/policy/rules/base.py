"""The commit rule interface: a pure function from a draft to its first rejected token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from livesub.policy.rules.draft_view import DraftView
from livesub.v1.messages_pb2 import Word

MAX_UNCERTAINTY, MAX_LAST_WORD_UNCERTAINTY = 0.6, 0.3  # The last word's audio may be truncated.


class StopPoint(NamedTuple):
    token_index: int
    reason: str


class Rule(ABC):
    max_tokens: ClassVar[int] = 48
    repetition_penalty: ClassVar[float] = 0  # 0 selects the model's default.
    source_suffix: ClassVar[str] = ""  # Appended to the source of an open sentence.
    # A rule that uses attention evaluates partial drafts. Its decision on a token must not depend on later
    # tokens, or the text would depend on the timing of the cancellation. Other rules get complete drafts.
    uses_attention: ClassVar[bool] = True

    def select_source_words(self, words: Sequence[Word], stable_count: int) -> Sequence[Word]:
        """Return the words to translate: those before the first unstable word with low confidence."""
        for index in range(stable_count, len(words)):
            if words[index].doubt > (MAX_UNCERTAINTY if index < len(words) - 1 else MAX_LAST_WORD_UNCERTAINTY):
                return words[:index]
        return words

    def can_commit(self, word_count: int, max_source_index: int) -> bool:
        """Return False if the first token of any draft would be rejected, so that none need be generated."""
        return True

    @abstractmethod
    def find_stop_point(self, draft: DraftView) -> StopPoint | None: ...
