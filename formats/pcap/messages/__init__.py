"""Requests rebuilt from payloads. Of a payload, only what `rows.Request` names gets out."""
