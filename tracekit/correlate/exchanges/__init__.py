"""Pairing requests with replies, and dividing their round trips into hops."""
