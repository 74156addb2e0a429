"""Prometheus metrics, served at /metrics. No label contains a session id or text."""

import contextlib
import logging
import time
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram

log = logging.getLogger(__name__)

_BUCKETS_S = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32)
_DECAY = 0.95

LAG_SECONDS = Histogram(
    "livesub_lag_seconds", "Time from sending a chunk until a stage has processed it.", ["stage"], buckets=_BUCKETS_S
)
WORK_SECONDS = Histogram("livesub_work_seconds", "Duration of one step of a stage.", ["stage"], buckets=_BUCKETS_S)
QUEUE_DEPTH = Histogram(
    "livesub_queue_depth", "Chunks pending at each read by a stage.", ["stage"], buckets=(1, 2, 4, 8, 32, 128)
)
AUDIO_SECONDS = Counter("livesub_audio_seconds", "Source media processed by a stage.", ["stage"])
REAL_TIME_FACTOR = Gauge("livesub_real_time_factor", "Moving average of work per second of source.", ["stage"])
DRAFT_STOPS = Counter("livesub_draft_stops", "Drafts by stop reason.", ["reason"])
GAPS = Counter("livesub_gaps", "Spans of source media that gave no text.", ["lang", "reason"])
GAP_SECONDS = Counter("livesub_gap_seconds", "Duration of those spans.", ["lang", "reason"])
SESSIONS = Gauge("livesub_sessions", "Sessions running on this gateway.")
REJECTED_SESSIONS = Counter("livesub_refused_sessions", "New sessions rejected for lack of capacity.", ["stage"])
PROBLEMS = Gauge("livesub_problems", "Current problems, as in /healthz.", ["component"])
MODEL_ERRORS = Counter("livesub_model_errors", "Model calls that failed.", ["stage"])
MODEL_REPLACEMENTS = Counter("livesub_model_replacements", "Hung models that were loaded again.", ["stage"])
FAILOVERS = Counter("livesub_failovers", "Work that this process resumed from the logs.", ["stage"])

_decayed_sums: dict[str, tuple[float, float]] = {}  # Seconds of work and of source media, by stage.


@contextlib.contextmanager
def measure_step(stage: str, source_ms: int, sent_unix_s: float) -> Iterator[None]:
    """Record the metrics of a block in which `stage` processes `source_ms` of media sent at `sent_unix_s`."""
    started_at = time.monotonic()
    yield
    WORK_SECONDS.labels(stage).observe(work_s := time.monotonic() - started_at)
    AUDIO_SECONDS.labels(stage).inc(source_s := max(source_ms, 0) / 1000)
    LAG_SECONDS.labels(stage).observe(max(0, time.time() - sent_unix_s))
    log.debug("%s took %.0f ms for %d ms of source", stage, work_s * 1000, source_ms)
    work_sum_s, source_sum_s = _decayed_sums.get(stage, (0, 0))
    _decayed_sums[stage] = work_sum_s, source_sum_s = _DECAY * work_sum_s + work_s, _DECAY * source_sum_s + source_s
    REAL_TIME_FACTOR.labels(stage).set(work_sum_s / max(source_sum_s, 0.1))
