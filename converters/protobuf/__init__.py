"""Encoding columns as protobuf messages, for any schema."""
