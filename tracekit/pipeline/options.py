"""Checking options, whether they come from flags, keywords or `tracekit.toml`."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tracekit.columns.budget import MB, SMALLEST_BUDGET, parse_size, set_budget
from tracekit.errors import InputError, UsageError
from tracekit.model.options import Moment, Options

_NS_PER_UNIT = {
    "ns": 1,
    "us": 10**3,
    "\N{MICRO SIGN}s": 10**3,
    "\N{GREEK SMALL LETTER MU}s": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "min": 60 * 10**9,
    "h": 3600 * 10**9,
    "d": 86400 * 10**9,
}
_TERM = re.compile(r"(\d+\.?\d*|\.\d+)\s*([^\d\s.]+)\s*")
_SECOND_FRACTION = re.compile(r"[.,](\d+)")
_LONGEST_NS = 1 << 62
_LARGEST_ID = (1 << 32) - 1


def parse_duration(value: object) -> int:
    """Turn `1.5s`, `-20ms`, `1h30m` or a timedelta into ns. Only 0 needs no unit."""
    if isinstance(value, timedelta):
        return value // timedelta(microseconds=1) * 1000
    text = str(value).strip()
    body = text[1:] if text.startswith(("+", "-")) else text
    terms = _TERM.findall(body)
    is_whole = terms and not _TERM.sub("", body) and all(unit in _NS_PER_UNIT for _, unit in terms)
    if body != "0" and not is_whole:
        raise ValueError("give a duration with its unit, such as 1.5s, 20ms or 300us")
    ns = round(sum(Decimal(number) * _NS_PER_UNIT[unit] for number, unit in terms))
    if ns >= _LONGEST_NS:
        raise ValueError("that is too long")
    return -ns if text.startswith("-") else ns


def _moment(value: object) -> Moment:
    text = value.isoformat() if isinstance(value, datetime) else str(value).strip()
    if not re.match(r"\d{4}-\d\d-\d\d|\d{8}T", text):
        try:
            ns = parse_duration(value)
        except ValueError as error:
            raise ValueError(f"{error}, or a time such as 2026-03-01T12:00:00.5Z") from None
        if ns < 0:
            raise ValueError("a duration counts from the trace's start, so it cannot be negative")
        return Moment(ns, absolute=False)
    return _wall_time(text)


def _wall_time(text: str) -> Moment:
    """A time without a zone is UTC, as every time that tracekit prints is."""
    # datetime stops at microseconds, so the fraction is read apart.
    fraction = _SECOND_FRACTION.search(text)
    if fraction and not re.search(r"\d\d:\d\d:\d\d$|[T ]\d{6}$", text[: fraction.start()]):
        raise ValueError("only the seconds may have a fraction, as in 2026-03-01T12:00:00.5Z")
    time = datetime.fromisoformat(_SECOND_FRACTION.sub("", text))
    seconds = round((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp())
    ns = seconds * 10**9 + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)
    if abs(ns) >= 2 * _LONGEST_NS:
        raise ValueError("that is outside the years 1678 to 2261")
    return Moment(ns, absolute=True)


def _strings(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list | tuple | set) else (str(value),)


def _pairs(parse: Callable[[Any], object], form: str) -> Callable[[Any], dict[str, object]]:
    def split(text: str) -> tuple[str, str]:
        key, _, value = text.rpartition("=")
        if not key or not value:
            raise ValueError(f"write it as {form}")
        return key, value

    def parse_pairs(given: Any) -> dict[str, object]:
        pairs = _flattened(given) if isinstance(given, Mapping) else map(split, _strings(given))
        return {key: parse(value) for key, value in pairs}

    return parse_pairs


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    """TOML reads an unquoted `eth0.pcap = ...` as a table within a table."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _whole_number(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not str(value).strip().isdecimal() or not least <= int(value) <= most:
            raise ValueError(f"give a whole number from {least} to {most}")
        return int(value)

    return parse


def _hertz(value: Any) -> float:
    try:
        rate = float(value)
    except ValueError:
        rate = math.nan
    if not 1e5 <= rate <= 1e12:
        raise ValueError("give the rate in Hz, such as 2593906000 or 2.6e9")
    return rate


def _name(value: object) -> str:
    if not str(value).strip():
        raise ValueError("a name cannot be empty")
    return str(value)


def _folder(value: Any) -> Path:
    if not Path(value).is_dir():
        raise ValueError("there is no such folder")
    return Path(value)


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("give true or false")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "machine": _pairs(_name, "GLOB=NAME"),
    "domain": _pairs(_whole_number(0, 0x7FEF), "MACHINE=ID"),
    "tsc_hz": _hertz,
    "offset": _pairs(parse_duration, "SOURCE=DURATION"),
    "reference": str,
    "symfs": _folder,
    "no_correlate": _switch,
    "start": _moment,
    "end": _moment,
    "slowest": _whole_number(1, 1_000_000),
    "exchange": _whole_number(0, _LARGEST_ID),
    "connection": _whole_number(0, _LARGEST_ID),
    "only": _strings,
    "skip": _strings,
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Return the fields of `Options` that `given` sets. None sets nothing."""
    checked = {}
    for name, value in given.items():
        if name not in _PARSERS:
            nearest = get_close_matches(name, _PARSERS) or _PARSERS
            raise UsageError(f"there is no option {name}; try {', '.join(nearest)}")
        if value is not None:
            try:
                checked[name] = _PARSERS[name](value)
            except (ValueError, TypeError) as error:
                shown = " ".join(_strings(value))
                raise UsageError(f"{flag(name)} {shown}: {error}") from error
    return checked


def limit_memory(value: object) -> None:
    """Apply `--memory`. It is no field of `Options`: it belongs to a process, not to a trace."""
    if value is None:
        return
    try:
        if (memory := parse_size(value)) < MB:
            raise ValueError("that is under a megabyte; give a size with its unit, such as 2GB")
    except ValueError as error:
        raise UsageError(f"--memory {value}: {error}") from error
    if memory < SMALLEST_BUDGET:
        logging.getLogger("tracekit").warning(
            "--memory %s: a large capture may still take up to %d MB", value, SMALLEST_BUDGET // MB
        )
    set_budget(memory)


def read_config(text: str, name: str, folder: Path) -> dict[str, Any]:
    """Check the options in a `tracekit.toml`. Its paths are relative to `folder`."""
    import tomllib

    try:
        given = {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()}
        if "symfs" in given:
            given["symfs"] = folder / str(given["symfs"])
        return check_options(given)
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise InputError(name, str(error), "correct or remove the file") from error


def combine(*layers: Mapping[str, Any]) -> Options:
    """Later layers override earlier ones; pairs, such as offsets, do so key by key."""
    fields: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict):
                kept = {key: old for key, old in fields.get(name, {}).items() if key not in value}
                value = kept | value
            fields[name] = value
    return Options(**fields)
