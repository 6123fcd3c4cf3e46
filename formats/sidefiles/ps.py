"""The saved output of `ps`, and of `grep ^iff: /proc/*/fdinfo/*`. Other lines are skipped."""

import re
from dataclasses import dataclass, field

from tracekit.formats.sidefiles.texts import texts_of
from tracekit.model.reading import Capture

HEADING = re.compile(r"^[ \t\w%]{0,200}\bPID\b[ \t\w%]{0,200}\b(?:COMMAND|CMD)\b", re.MULTILINE)
TAP_OWNER = re.compile(r"^/proc/(\d{1,9})/fdinfo/\d+:iff:\s*(\S+)", re.MULTILINE)

_THREAD_COLUMNS = ("TID", "LWP", "SPID")
# QEMU's `-name web,...` or `-name guest=web,...`, in which a comma is doubled, and Firecracker's.
_GUEST_NAME = re.compile(r"\s(?:--?name\s+(?:\S*?guest=)?|--id\s+)((?:[^\s,]|,,)+)")
_TAP = re.compile(r"[\s,](?:ifname|tap)=([^\s,]+)")


@dataclass
class Processes:
    """What the side files say of the processes that may run guests."""

    pid_of_thread: dict[int, int] = field(default_factory=dict)
    guest_names: dict[int, str] = field(default_factory=dict)
    pid_of_tap: dict[str, int] = field(default_factory=dict)

    def add_listing(self, text: str) -> None:
        """Read `ps` with any columns, so long as none before the ids holds a space."""
        if not (heading := HEADING.search(text)):
            return
        titles = heading[0].split()
        pid_at = titles.index("PID") if "PID" in titles else 0
        tid_at = next((titles.index(name) for name in _THREAD_COLUMNS if name in titles), pid_at)
        for line in text[heading.end() :].splitlines():
            cells = line.split()
            ids = [cells[at] for at in (pid_at, tid_at) if at < len(cells)]
            if len(ids) == 2 and all(re.fullmatch(r"[0-9]{1,9}", cell) for cell in ids):
                pid, tid = map(int, ids)
                self.pid_of_thread[tid] = pid
                if name := _GUEST_NAME.search(line):
                    self.guest_names[pid] = name[1].replace(",,", ",")
                self.pid_of_tap |= dict.fromkeys(_TAP.findall(line), pid)


def processes(capture: Capture) -> Processes:
    """Join a capture's listings. Nearer files win, and the kernel's word on a tap over QEMU's."""
    found = Processes()
    for text in reversed(list(texts_of(capture, "ps"))):
        found.add_listing(text)
    for text in reversed(list(texts_of(capture, "tap-owners"))):
        found.pid_of_tap |= {tap: int(pid) for pid, tap in TAP_OWNER.findall(text)}
    return found
