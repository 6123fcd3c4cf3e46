"""Decoding the headers of many packets at once, from the link layer to the innermost transport."""
