"""OTLP, OpenTelemetry's format, for the tracing UIs that people already use."""
