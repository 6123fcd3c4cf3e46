"""Packets followed from point to point, and paired into requests and replies."""
