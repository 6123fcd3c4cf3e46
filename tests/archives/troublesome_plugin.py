"""A reader that misbehaves as its file says: `trouble ACTION [FOLDER]`."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from tracekit.plugin import Converter, Plugin, Reader


def read(capture, sink):
    _, action, *folder = capture.path.read_text().split()
    sink.emit("counters", {"raw_ts": np.array([1]), "track": action, "value": 1.0})
    if action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "raise":
        raise KeyError("no such thing")
    if action == "mistype":
        sink.emit("counters", {"raw_ts": np.array([2]), "value": "much"})
    if action == "wait":
        # Says who it is, then holds on until the test lets it go.
        Path(folder[0], f"{os.getpid()}-{os.getppid()}.pids").touch()
        while not Path(folder[0], "go").exists():
            time.sleep(0.02)
    sink.describe(records=1)


def write(tables, output, options):
    output.write(b"half")
    raise ZeroDivisionError("no good")


PLUGIN = Plugin(
    1,
    [Reader("trouble", lambda head: head.startswith(b"trouble "), read)],
    [Converter("trouble", (".trouble",), write)],
)
BLIND = Plugin(1, [Reader("blind", lambda head: head[10**6], read)])
FUTURE = Plugin(2)
USURPER = Plugin(1, converters=[Converter("mine", (".pftrace",), write)])
