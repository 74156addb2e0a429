"""Proposes speculative tokens from n-grams of a stream's earlier translations and of its current source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

MAX_HISTORY_TOKENS = 4096
MAX_NGRAM_SIZE = 3
# On a CPU, a pass over up to four tokens is bound by memory, and each further token adds about an eighth.
MAX_PROPOSED_TOKENS, MIN_PROBABILITY = 3, 0.15
HINT_PROBABILITY = 0.6  # That a hint is accepted in full.


def _encode_tokens(tokens: Sequence[int]) -> str:
    """One character per token, so that n-grams are found by substring search."""
    return "".join(map(chr, tokens))


@dataclass
class NgramSpeculator:
    _history: str = ""

    def record_tokens(self, tokens: Sequence[int]) -> None:
        self._history = (self._history + _encode_tokens(tokens))[-MAX_HISTORY_TOKENS:]

    def propose_tokens(self, source: Sequence[int], target: Sequence[int], hint: list[int]) -> list[int]:
        """Return `hint`, extended by the tokens that are likely to follow it after `target`."""
        corpus, context = self._history + _encode_tokens(source), _encode_tokens([*target, *hint][-MAX_NGRAM_SIZE:])
        proposal, probability = list(hint), HINT_PROBABILITY if hint else 1.0
        for _ in range(MAX_PROPOSED_TOKENS):
            if not (successors := _count_successors(corpus, context)):
                break
            [(successor, count)] = successors.most_common(1)
            if (probability := probability * count / (successors.total() + 1)) < MIN_PROBABILITY:
                break
            proposal.append(ord(successor))
            context += successor
        return proposal


def _count_successors(corpus: str, context: str) -> Counter[str]:
    """Count the tokens that follow the longest suffix of `context` that `corpus` contains."""
    for size in range(min(MAX_NGRAM_SIZE, len(context)), 0, -1):
        if successors := Counter(rest[0] for rest in corpus.split(context[-size:])[1:] if rest):
            return successors
    return Counter()
