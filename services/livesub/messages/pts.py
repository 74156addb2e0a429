"""Presentation timestamps as in MPEG-TS and `Anchor.pts`: a 33-bit counter at 90 kHz."""

PTS_RATE = 90_000
PTS_PER_MS = PTS_RATE // 1000
PTS_MODULUS = 2**33
PTS_PERIOD_S = PTS_MODULUS / PTS_RATE


def subtract_timestamps(minuend: float, subtrahend: float, period: float) -> float:
    """Return the signed difference of least magnitude between two timestamps that wrap at `period`."""
    return (minuend - subtrahend + period / 2) % period - period / 2
