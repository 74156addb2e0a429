from types import SimpleNamespace

from livesub.runtime import retry
from livesub.runtime.retry import Backoff


def test_delay_doubles_up_to_maximum_and_reset_restarts_it(monkeypatch):
    now_s = 100
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: now_s))
    backoff = Backoff(1, 5)
    assert [backoff.get_next_delay() for _ in range(5)] == [1, 2, 4, 5, 5]
    now_s += 17
    assert (backoff.retry_count, backoff.elapsed_s) == (5, 17)
    backoff.reset()
    assert (backoff.retry_count, backoff.elapsed_s, backoff.get_next_delay()) == (0, 0, 1)


def test_jitter_shortens_delay_by_at_most_half():
    backoff = Backoff(4, 4, jitter=True)
    delays_s = {backoff.get_next_delay() for _ in range(50)}
    assert 2 <= min(delays_s) < max(delays_s) <= 4
