"""OpenTelemetry tracing. Each chunk is one trace, propagated in message headers."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager

from opentelemetry import propagate, trace

type Headers = Mapping[str, str]

_tracer = trace.get_tracer("livesub")


def configure_tracing(service: str, require_trace_ids: bool = False) -> None:
    """Export spans over OTLP if the OTEL_* variables enable it. `require_trace_ids` generates ids even if not."""
    env = os.environ
    endpoint = env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or env.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    export_enabled = env.get("OTEL_TRACES_EXPORTER", "otlp" if endpoint else "none") != "none"
    if not export_enabled and not require_trace_ids:
        return
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    protocol = env.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or env.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    provider = TracerProvider(resource=Resource.create({"service.name": env.get("OTEL_SERVICE_NAME", service)}))
    if export_enabled:
        exporter = grpc_exporter.OTLPSpanExporter() if protocol == "grpc" else http_exporter.OTLPSpanExporter()
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


def get_trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


def start_span(name: str, parent: Headers, **attributes: str | int) -> AbstractContextManager[trace.Span]:
    """Start the current span, which is the parent of messages sent inside it. An empty `parent` starts a new trace."""
    return _tracer.start_as_current_span(name, propagate.extract(parent), attributes=attributes)


def start_leaf_span(name: str, parent: Headers) -> trace.Span:
    """Start a span that never becomes the current span, so it can stay open across a generator's yields."""
    return _tracer.start_span(name, propagate.extract(parent)) if parent else trace.INVALID_SPAN


def flush_spans() -> None:
    if shutdown := getattr(trace.get_tracer_provider(), "shutdown", None):
        shutdown()
