"""Requests rebuilt from payloads. Of a payload, only what `rows` emits gets out."""
