"""The one spelling of trace and span ids, whichever file, header or flag they come from."""

import re

_HEX = re.compile(r"[0-9a-f]{1,32}")
_SHORT_DIGITS, _LONG_DIGITS = 16, 32


def trace_id(text: str) -> str | None:
    """Spell a hex id with 16 digits, or 32 if it needs them. Zero is None; no hex is an error."""
    text = text.lower()
    if text and not _HEX.fullmatch(text):
        raise ValueError("an id is not in hex")
    digits = text.lstrip("0")
    width = _LONG_DIGITS if len(digits) > _SHORT_DIGITS else _SHORT_DIGITS
    return digits.zfill(width) if digits else None


def span_id(text: str) -> str | None:
    """Like `trace_id`, for an id of 64 bits."""
    spelt = trace_id(text)
    if spelt and len(spelt) > _SHORT_DIGITS:
        raise ValueError("a span id is longer than 64 bits")
    return spelt
