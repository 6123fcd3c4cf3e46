"""Where tests find recordings and peer tools. What a machine lacks makes a test skip."""

import atexit
import importlib.util
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import pyarrow as pa
import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "samples"
RECORDINGS = ROOT / "tests/support/recordings"
SHARED = ROOT.parent / "shared"
NEEDS_SHARED = "needs ../shared"

CAPTURE_SETS = ("sample", "quiet", "contended-credit", "contended-credit2", "tcp-http")


def content_of(path):
    """Read a file, or else its copy that ends in `.gz` or `.zst`."""
    copies = (Path(f"{path}{suffix}") for suffix in (".gz", ".zst"))
    with pa.input_stream(next(filter(Path.exists, copies), path)) as stream:
        return stream.read()


@cache
def unpacked(name):
    """Return a folder with the files of `recordings/NAME.tar.xz`. Do not change them."""
    folder = Path(tempfile.mkdtemp(prefix="recording-"))
    atexit.register(shutil.rmtree, folder)
    with tarfile.open(RECORDINGS / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


@cache
def _checked_in():
    """Lay out the part of `../shared` that the repository holds too."""
    folder = unpacked("answers")
    for path in SAMPLES.glob("*/*"):
        plain = str(path.relative_to(SAMPLES)).removesuffix(".zst")
        target = folder / "captures/sample/captures" / plain
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content_of(path))
    return folder


def shared(relative):
    """Return a path in `../shared`, or in the repository's copy of it. Call it inside a test."""
    # The copy holds whole sets, but only some of what lies above them.
    if re.match(r"captures/(sample|extras/xentrace-hvm)(/|$)", relative):
        return _checked_in() / relative
    if not (SHARED / relative).exists():
        pytest.skip(f"{NEEDS_SHARED}/{relative}, which is not part of the repository")
    return SHARED / relative


def shared_files(pattern):
    """List files for `parametrize`, as relative paths to pass to `shared`.

    With no match, the pattern stands in, so that the test is skipped with a reason.
    """
    roots = (_checked_in(), SHARED)
    found = {str(path.relative_to(root)) for root in roots for path in root.glob(pattern)}
    return sorted(found) or [pattern]


def exhaustive(cases):
    """Mark cases for `parametrize` that run only in `make exhaustive`."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.exhaustive) for row in rows]


def peer(program):
    """Return the path of an independent tool."""
    return shutil.which(program) or pytest.skip(f"needs {program} on PATH")


def package(name):
    """Require a Python package from outside the `test` extra."""
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs the Python package {name}")


def run_peer(program, *arguments, check=True):
    """Run an independent tool and return what it printed."""
    result = subprocess.run(
        [peer(program), *map(str, arguments)],
        capture_output=True,
        check=check,
        env=os.environ | {"DEBUGINFOD_URLS": ""},
    )
    return result.stdout.decode(errors="backslashreplace")


def privileged(program, *arguments):
    """Run a tool that needs root, or a feature that a kernel may lack."""
    if os.geteuid():
        pytest.skip(f"needs root, to run {program}")
    result = subprocess.run([peer(program), *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"needs `{program} {' '.join(map(str, arguments))}` to work: {result.stderr}")
    return result.stdout
