"""Tasks, retries, logging, metrics and tracing."""
