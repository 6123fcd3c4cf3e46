"""Perfetto's protobuf trace format."""
