"""Timing whole processes, and making inputs of any size."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.application_traces import enlarge_json, enlarge_protobuf
from tests.support.environment import SHARED, unpacked
from tests.support.ftrace_files import enlarge

TRACEKIT = str(Path(sys.executable).with_name("tracekit"))
APPLICATION_TRACES = {"app.json": enlarge_json, "app.pftrace": enlarge_protobuf}
ORIGINALS = SHARED / "captures/contended-credit2/captures/dom0"


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float


def run_once(command, folder):
    """Run a command in `folder`, with its output going to a file there."""
    environment = os.environ | {"DEBUGINFOD_URLS": ""}
    # A child's peak memory starts at its parent's, which this resets.
    Path("/proc/self/clear_refs").write_text("5")
    with tempfile.TemporaryFile(dir=folder) as out, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()[-2000:].decode(errors='replace')}")
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def measure(commands, folder, runs):
    """Run the commands in turn, `runs` times over. Give median times and the highest peak."""
    costs = [[] for _ in commands]
    for _ in range(runs):
        for command, own in zip(commands, costs, strict=True):
            own.append(run_once(command, folder))
            for output in Path(folder).glob("out.*"):
                shutil.rmtree(output) if output.is_dir() else output.unlink()
    return [
        Cost(
            statistics.median(cost.wall_s for cost in own),
            statistics.median(cost.cpu_s for cost in own),
            max(cost.peak_mb for cost in own),
        )
        for own in costs
    ]


def made_input(name, megabytes, folder):
    """Generate `mixed.pcap`, a busy server's traffic, or repeat a real capture, to this size."""
    path = Path(folder, f"{megabytes}-{name}")
    if name in APPLICATION_TRACES and not path.exists():
        APPLICATION_TRACES[name](path, megabytes)
    if name == "trace.dat" and not path.exists():
        enlarge(unpacked("ftrace") / "v6.dat", path, megabytes)
    if not path.exists():
        if not ORIGINALS.is_dir():
            sys.exit("the benchmarks need the captures in ../shared")
        tool = [SHARED / "tools/enlarge.py", ORIGINALS / name]
        if name == "mixed.pcap":
            tool = [SHARED / "tools/mixed_pcap.py"]
        subprocess.run([sys.executable, *tool, path, str(megabytes)], check=True, stdout=sys.stderr)
    return str(path)


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.machine()
    return f"{os.cpu_count()} cores of {model}, Python {platform.python_version()}"
