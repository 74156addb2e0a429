import pytest

from livesub.config import limits
from livesub.errors import OverloadedError


def test_rate_limit_is_per_caller_and_resets_in_each_window(monkeypatch):
    monkeypatch.setattr(limits.time, "monotonic", lambda: now_s)
    limiter = limits.RateLimiter(2)
    for now_s in (0, limits.WINDOW_S):  # noqa: B007
        for _ in range(2 * limits.WINDOW_S):
            limiter.record_request("one")
        with pytest.raises(OverloadedError):
            limiter.record_request("one")
        limiter.record_request("another")
