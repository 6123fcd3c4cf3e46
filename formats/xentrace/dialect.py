"""Which form each kind of record has in one file. The file states neither version nor vendor."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.sidefiles.xl import HostInfo
from tracekit.formats.xentrace import problems
from tracekit.formats.xentrace.first_pass import FirstPass
from tracekit.formats.xentrace.layouts import framing, host, hvm, pv, scheduler
from tracekit.formats.xentrace.layouts.framing import VERSIONS, Form
from tracekit.model.reading import Sink

Vendor = Literal["intel", "amd"]

FORMS = (*scheduler.FORMS, *hvm.FORMS, *pv.FORMS, *host.FORMS)

# AMD's reasons for interrupts, I/O and HLT start here, above all of Intel's.
_FIRST_COMMON_SVM_REASON = 96
# The word and bit of each vendor's virtualization feature in `xl info`, from this version on.
_FEATURE_BITS: dict[Vendor, tuple[int, int]] = {"intel": (1, 5), "amd": (3, 2)}
_FEATURES_SINCE = (4, 7)


@dataclass(frozen=True)
class Kind:
    """A distinct record header, and what `Scanner.kinds` says of its payloads."""

    event: int
    words: int
    timed: bool
    any_bits: int
    largest_half: int


@dataclass(frozen=True)
class Dialect:
    """How to read one file. `kinds` and `forms` are numbered as `FirstPass.headers` are."""

    kinds: Sequence[Kind]
    forms: Sequence[Form]
    vendor: Vendor

    def kinds_of(self, *names: str) -> list[Kind]:
        return [
            kind for kind, form in zip(self.kinds, self.forms, strict=True) if form.name in names
        ]


def find_dialect(found: FirstPass, info: HostInfo, sink: Sink) -> Dialect:
    kinds = _kinds(found)
    candidates = _candidates(kinds)
    versions = _likely_versions(kinds, candidates, info)
    forms = [_form_in(fitting, versions[-1]) for fitting in candidates]
    doubtful = {
        form.name
        for form, fitting in zip(forms, candidates, strict=True)
        if _form_in(fitting, versions[0]) is not form
    }
    if doubtful:
        events = ", ".join(f"xen.{name}" for name in sorted(doubtful))
        sink.report(problems.VERSION_GUESSED, events=events, minor=versions[-1])
    exits = [kind for kind, form in zip(kinds, forms, strict=True) if form.name == "vmexit"]
    vendor = _vendor_in_file(exits, forms) or _vendor_of_host(info)
    if exits and not vendor and versions[0] <= hvm.SHARED_EXIT_UNTIL:
        sink.report(problems.VENDOR_GUESSED)
    return Dialect(kinds, forms, vendor or "intel")


def _kinds(found: FirstPass) -> list[Kind]:
    keys = found.headers.keys().astype("<u4")
    offsets = np.arange(len(keys), dtype=np.int64) * keys.itemsize
    headers = Records(framing.HEADER, keys.view(np.uint8), offsets)
    columns = [headers[name].tolist() for name in ("event", "words", "timed")]
    payloads = found.kinds[: len(keys)].tolist()
    return [Kind(*header, *payload) for *header, payload in zip(*columns, payloads, strict=True)]


def _candidates(kinds: Sequence[Kind]) -> list[list[Form]]:
    """List the forms that fit each kind's id and word count. There is always one."""
    by_event = defaultdict(list)
    for form in FORMS:
        for event in form.ids if isinstance(form.ids, tuple) else (form.ids,):
            by_event[event].append(form)
    return [
        [form for form in by_event[kind.event] if _fits(form, kind)]
        or [host.GUEST if kind.event & framing.CLASS_BITS == framing.GUEST_CLASS else host.UNKNOWN]
        for kind in kinds
    ]


def _fits(form: Form, kind: Kind) -> bool:
    spare = kind.words * size_of(framing.WORD) - size_of(form.layout)
    return spare == 0 or (spare > 0 and form.open_ended)


def _likely_versions(
    kinds: Sequence[Kind], candidates: Sequence[list[Form]], info: HostInfo
) -> list[int]:
    """List the versions that explain the most kinds, oldest first. Backports may spoil a few."""
    if info.version:
        _, minor = min(max(info.version, (4, VERSIONS[0])), (4, VERSIONS[-1]))
        return [minor]
    votes = Counter(dict.fromkeys(VERSIONS, 0))
    for kind, fitting in zip(kinds, candidates, strict=True):
        versions = {minor for form in fitting for minor in range(form.since, form.until + 1)}
        if kind.event in scheduler.ONCE_UNTIMED:
            versions = {m for m in versions if (m > scheduler.UNTIMED_UNTIL) == kind.timed}
        votes.update(versions)
    most = max(votes.values())
    return [minor for minor in VERSIONS if votes[minor] == most]


def _form_in(fitting: Sequence[Form], minor: int) -> Form:
    return min(fitting, key=lambda form: max(form.since - minor, minor - form.until))


def _vendor_in_file(exits: Sequence[Kind], forms: Sequence[Form]) -> Vendor | None:
    if any(form is hvm.VMX_INTERRUPT for form in forms):
        return "intel"
    if any(form is hvm.SVM_INTERRUPT for form in forms) or any(
        kind.event in hvm.SVM_EXITS
        or kind.event & hvm.NESTED
        or kind.largest_half >= _FIRST_COMMON_SVM_REASON
        for kind in exits
    ):
        return "amd"
    return None


def _vendor_of_host(info: HostInfo) -> Vendor | None:
    if info.cpu_features and info.version and info.version >= _FEATURES_SINCE:
        for vendor, (word, bit) in _FEATURE_BITS.items():
            if info.cpu_features[word] >> bit & 1:
                return vendor
    return None
