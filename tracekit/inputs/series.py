"""The names that recorders give to the pieces of a capture. They only support what content says."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath

from tracekit.model.suffixes import PCAP, stem

# dumpcap and editcap write x_00002_20240131235959.pcapng. Newer ones can put the time first.
_RING = re.compile(r"_(?P<count>\d{5})_\d{14}|_\d{14}_(?P<late_count>\d{5})")
# A date, a time of day or Unix time, from `tcpdump -G` or perf.
_STAMP = re.compile(
    r"[-_.]?(?<!\d)(\d{4}([-_.:T]?\d\d){3,}(?!\d)|\d{4}(-\d\d){2}|\d{6,}|\d\d([-_:]\d\d){2,})"
)
# `tcpdump -C` counts after the whole name, from nothing or, with `-W`, from 0.
_COUNT = re.compile(r"\d{1,5}$")
_PCAP_SUFFIX = re.compile(rf"\.({PCAP})$", re.IGNORECASE)


@dataclass(frozen=True)
class SeriesName:
    """A file's name, taken apart. `series` is its path without any count, time or compression."""

    series: PurePosixPath
    plain: PurePosixPath
    count: int
    # Only a recorder counts in this way, whereas `eth0` and `eth1` may be anything.
    is_rotated: bool
    # The digits of the time in the name.
    stamp: str = ""

    @classmethod
    def of(cls, path: PurePosixPath) -> "SeriesName":
        plain = stem(path.name)
        if ring := _RING.search(plain):
            series, count = _RING.sub("", plain), int(ring["count"] or ring["late_count"])
            return cls(path.parent / series, path.parent / plain, count, True)
        stamp, unstamped = _STAMP.search(plain), _STAMP.sub("", plain)
        counted, series = _COUNT.search(unstamped), _COUNT.sub("", unstamped)
        return cls(
            path.parent / series,
            path.parent / plain,
            int(counted[0]) if counted else 0,
            bool(counted and _PCAP_SUFFIX.search(series)),
            re.sub(r"\D", "", stamp[0]) if stamp else "",
        )

    @property
    def seconds(self) -> float | None:
        """Return the time in the name, if it is Unix time or has a date and seconds."""
        with suppress(ValueError):
            if len(self.stamp) >= 14:
                whole = datetime.strptime(self.stamp[:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
                return whole.timestamp() + float(f"0.{self.stamp[14:]}0")
        return int(self.stamp) if len(self.stamp) == 10 else None

    @property
    def is_from_perf(self) -> bool:
        """Tell whether the time has hundredths of a second, as `--switch-output` writes it."""
        return len(self.stamp) == len("YYYYmmddHHMMSScc")

    def counts_on_to(self, other: "SeriesName") -> bool:
        """Tell whether a recorder would give `other` to the piece after this one."""
        following = self.series, self.stamp, self.count + 1
        return other.is_rotated and following == (other.series, other.stamp, other.count)
