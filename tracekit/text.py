"""Names and figures inside sentences, as findings and diagnoses spell them."""

import re

# Control characters, line separators, marks that reverse text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# A timeline that reaches beyond 1973 is Unix time, since no machine is up for that long.
EARLIEST_UNIX_NS = 10**17


def printable(text: str) -> str:
    """Escape what a terminal would obey or a page would hide. Names come from captures."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def in_ms(ns: float) -> str:
    """Spell a time in ms, without the unit: 0.031, 0.29, 27.1 or 302."""
    ms = ns / 1e6
    decimals = sum(abs(ms) < limit for limit in (99.95, 9.995, 0.0995))
    return f"{ms:,.{decimals}f}"


def lasting(ns: float) -> str:
    """Spell a time with its unit. Latencies are all in ms, so that they compare at a glance."""
    return f"{ns / 1e9:,.2f} s" if abs(ns) >= 999.5e6 else f"{in_ms(ns)} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def and_others(name: str, others: int) -> str:
    return f"{name} and {counted(others, 'other')}" if others else name


def percent(part: float, whole: float) -> str:
    """A part that is not nothing never reads 0%, and one that is not all never reads 100%."""
    share = 100 * part / whole if whole else 0
    if 0 < share < 1 or 99.5 <= share < 100:
        return "<0.1%" if share < 0.05 else f"{min(share, 99.9):.1f}%"
    return f"{share:.0f}%"


def endpoint(address: str, port: int | None) -> str:
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
