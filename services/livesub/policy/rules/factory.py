"""Builds the commit rule for a session's settings."""

from livesub.policy.rules.alignatt import AlignAtt
from livesub.policy.rules.alignatt4llm import AlignAtt4Llm
from livesub.policy.rules.base import Rule
from livesub.policy.rules.baselines import HoldN, LocalAgreement


def create_rule(policy: str, latency: str) -> Rule | None:
    """Return None if only complete sentences are committed."""
    if latency == "sentence":
        return None
    match policy.partition(":"):
        case ("hold", _, word_count):
            return HoldN(int(word_count))
        case ("agreement", _, _):
            return LocalAgreement()
        case ("paper", _, _):
            return AlignAtt4Llm()
    return AlignAtt(margin=0 if latency == "low" else 4)
