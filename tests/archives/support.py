"""Archives with known contents, and plug-ins that look installed."""

import json
import os
import struct
import time
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.command import run_tracekit
from tests.support.environment import ROOT
from tests.support.samples import sample_bytes

HERE = Path(__file__).parent
TROUBLE = {"trouble": "troublesome_plugin:PLUGIN"}


def pcap_of(count):
    """Return a real capture's packets, repeated or cut to this count."""
    data = sample_bytes("web/eth0.pcap")
    packets, offset = [], 24
    while offset < len(data):
        end = offset + 16 + struct.unpack_from("<I", data, offset + 8)[0]
        packets.append(data[offset:end])
        offset = end
    records = []
    for number in range(count):
        lap, packet = number // len(packets), packets[number % len(packets)]
        seconds = struct.unpack_from("<I", packet)[0] + 10 * lap
        records.append(struct.pack("<I", seconds) + packet[4:])
    return data[:24] + b"".join(records)


def index_of(folder):
    return {row["job"]: row for row in pq.read_table(folder / "index.parquet").to_pylist()}


def statuses(folder):
    return {job: row["status"] for job, row in index_of(folder).items()}


def contents(folder):
    """Map every file but the index, whose timings vary, to its bytes."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "index.parquet"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def rows_of(*arguments, **options):
    return json.loads(run_tracekit(*arguments, "--format", "json", **options).stdout)


def with_plugins(folder, entry_points, source=HERE):
    """Return an environment in which a package with these entry points is installed."""
    info = folder / "site/some_package-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: some-package\nVersion: 1.0\n")
    lines = [f"{name} = {target}\n" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("[tracekit.plugins]\n" + "".join(lines))
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [info.parent, source, ROOT]))}


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def waiting_worker(folder):
    """Wait for a `trouble wait` job to start, and return its process id and its parent's."""
    marker = wait_for(lambda: next(folder.glob("*.pids"), None))
    return tuple(map(int, marker.stem.split("-")))


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True
