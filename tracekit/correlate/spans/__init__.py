"""Turning the requests in captures into spans, and joining those to the spans from files."""
