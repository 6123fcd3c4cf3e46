"""How names, numbers, times and percentages are spelt, in sentences and in tables."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

# Control characters, line separators, marks that reverse text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# A timeline that reaches beyond 1973 is Unix time, since no machine is up for that long.
EARLIEST_UNIX_NS = 10**17


class Figure(str):
    """Text that a table lines up on the right, as it does a number."""


def printable(text: str) -> str:
    """Escape what a terminal would obey or a page would hide. Names come from captures."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shortened(text: str | None, width: int) -> str | None:
    return text if text is None or len(text) <= width else text[: width - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def and_others(name: str, others: int) -> str:
    return f"{name} and {counted(others, 'other')}" if others else name


def format_endpoint(address: str, port: int | None) -> str:
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def format_count(count: int) -> Figure:
    return Figure(f"{count:,}")


def format_quantity(value: float) -> Figure:
    """Spell a count or a rate in brief: 0.125, 4,096 or 2.50 G."""
    for suffix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if abs(value) >= size:
            return Figure(f"{value / size:.2f} {suffix}")
    return format_count(round(value)) if abs(value) >= 100 else Figure(f"{value:.3g}")


def format_bytes(count: int) -> Figure:
    """Spell a size in the decimal unit that suits it: 512 B, 4.10 kB or 27.1 MB."""
    return _in_units(count, (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)), "B")


def format_percent(part: float, whole: float) -> str:
    """Spell a share for a sentence. Only nothing reads 0%, and only the whole reads 100%."""
    share = 100 * part / whole if whole else 0
    if 0 < share < 1 or 99.5 <= share < 100:
        return "<0.1%" if share < 0.05 else f"{min(share, 99.9):.1f}%"
    return f"{share:.0f}%"


def format_share(part: float | None, whole: float = 1) -> Figure | None:
    """Spell a share for a column, always with one decimal. An unknown one is None."""
    return Figure(f"{part / whole:.1%}") if part is not None and whole else None


def format_duration(ns: float) -> Figure:
    """Spell a duration in the unit that suits it: 31 ns, 290 µs or 27.1 ms."""
    return _in_units(ns, (("s", 1e9), ("ms", 1e6), ("\N{MICRO SIGN}s", 1e3)), "ns")


def _in_units(value: float, units: Sequence[tuple[str, float]], smallest: str) -> Figure:
    for unit, size in units:
        if abs(value) >= size:
            scaled = value / size
            decimals = 2 if abs(scaled) < 10 else 1 if abs(scaled) < 100 else 0
            return Figure(f"{scaled:.{decimals}f} {unit}")
    return Figure(f"{value:.0f} {smallest}")


def format_latency(ns: float) -> str:
    """Spell a duration in ms up to a second, so that latencies compare at a glance."""
    return f"{ns / 1e9:,.2f} s" if abs(ns) >= 999.5e6 else f"{format_ms(ns)} ms"


def format_ms(ns: float) -> str:
    """Spell a duration in ms, without the unit: 0.031, 0.29, 27.1 or 302."""
    ms = ns / 1e6
    decimals = sum(abs(ms) < limit for limit in (99.95, 9.995, 0.0995))
    return f"{ms:,.{decimals}f}"


def format_elapsed(ts: int, origin: int) -> Figure:
    """Spell how far into the trace a time is, in seconds."""
    return Figure(f"{(ts - origin) / 1e9:.3f} s")


def format_time(ts: int) -> str:
    """Spell a wall-clock time as `--start` takes it, and any other in seconds."""
    seconds, ns = divmod(ts, 10**9)
    if ts < EARLIEST_UNIX_NS:
        return f"{ts / 1e9:.6f} s"
    time = datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)
    return f"{time:%Y-%m-%dT%H:%M:%S}.{ns:09d}Z"


def format_date(ts: int) -> str | None:
    """Spell a wall-clock time to the second. Any other time has no date."""
    if ts < EARLIEST_UNIX_NS:
        return None
    return f"{datetime.fromtimestamp(ts // 10**9, UTC):%Y-%m-%d %H:%M:%S} UTC"
