"""Settings, limits and session plans."""
