"""The saved output of `xl info`, `xl list` and `xl vcpu-list`. Other lines are skipped."""

import re
from dataclasses import dataclass

from tracekit.formats.sidefiles.texts import texts_of
from tracekit.model.reading import Capture, SideKind

_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*:(.*)$", re.MULTILINE)
_MEGAHERTZ = re.compile(r"(\d{1,6})(?:[.,](\d{1,6}))?")
_VERSION = re.compile(r"(\d{1,3})\.(\d{1,3})\b")
_CAPABILITIES = re.compile(r"[0-9a-f]{8}(:[0-9a-f]{8}){3,}")

# A name may hold spaces and digits, so a row is told by the columns that follow it. Those of
# `xl list` are ID, Mem, VCPUs and State; those of `xl vcpu-list` are ID, VCPU, CPU and State.
_ROW = r"^[ \t]*(\S.{0,255}?)[ \t]+(\d{1,5})[ \t]+\d+[ \t]+(?:\d+|-)[ \t]+[-a-zA-Z]{%s}[ \t]+\d"
_LISTINGS: dict[SideKind, re.Pattern[str]] = {
    "xl-list": re.compile(_ROW % "5,7", re.MULTILINE),
    "xl-vcpu-list": re.compile(_ROW % "3", re.MULTILINE),
}
# `xl list -c` ends each row with the domain's CPU pool, after the time and any other columns.
_POOL_HEADING = re.compile(r"\bCpupool[ \t]*$", re.MULTILINE)
_POOL = re.compile(_ROW % "5,7" + r".*[ \t](\S+)[ \t]*$", re.MULTILINE)
# What `xl` prints for a domain that is being destroyed.
_NO_NAME = "(null)"


@dataclass(frozen=True)
class HostInfo:
    """What `xl info` says. Whatever it does not say is None."""

    hostname: str | None = None
    tsc_hz: float | None = None
    # The value of the last digit that was printed.
    tsc_step_hz: float = 0.0
    version: tuple[int, int] | None = None
    # The words of `hw_caps`. Their order was fixed in Xen 4.7.
    cpu_features: tuple[int, ...] = ()


def parse_info(text: str) -> HostInfo:
    settings = {key: value.strip() for key, value in _SETTING.findall(text)}
    rate = _MEGAHERTZ.fullmatch(settings.get("cpu_mhz", ""))
    whole, decimals = rate.groups("") if rate else ("0", "")
    step_hz = 10 ** (6 - len(decimals))
    major_minor = f"{settings.get('xen_major')}.{settings.get('xen_minor')}"
    version = _VERSION.match(major_minor) or _VERSION.match(settings.get("xen_version", ""))
    features = _CAPABILITIES.match(settings.get("hw_caps", ""))
    return HostInfo(
        hostname=settings.get("host") or None,
        tsc_hz=int(whole + decimals) * step_hz or None,
        tsc_step_hz=step_hz,
        version=(int(version[1]), int(version[2])) if version else None,
        cpu_features=tuple(int(word, 16) for word in features[0].split(":")) if features else (),
    )


def parse_names(text: str, kind: SideKind) -> dict[int, str]:
    """Map domain ids to names, from the output of `xl list` or `xl vcpu-list`."""
    rows = _LISTINGS[kind].findall(text)
    return {int(domain): name for name, domain in rows if name != _NO_NAME}


def host_info(capture: Capture) -> HostInfo:
    """Read the `xl info` nearest to a capture, if there is one."""
    return parse_info(next(texts_of(capture, "xl-info"), ""))


def domain_names(capture: Capture) -> dict[int, str]:
    """Join all of a capture's listings. `xl list` and nearer files come first."""
    names: dict[int, str] = {}
    for kind in _LISTINGS:
        for text in texts_of(capture, kind):
            names = parse_names(text, kind) | names
    return names


def domain_pools(capture: Capture) -> dict[int, str]:
    """Map domain ids to their CPU pools, where a listing gives them."""
    listings = [text for text in texts_of(capture, "xl-list") if _POOL_HEADING.search(text)]
    return {int(row[1]): row[2] for text in reversed(listings) for row in _POOL.findall(text)}
