"""What tests need from outside the checkout. A plain clone skips without it; CI fails."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "samples"
RECORDINGS = ROOT / "tests/support/recordings"
SHARED = ROOT.parent / "shared"

CAPTURE_SETS = ("sample", "quiet", "contended-credit", "contended-credit2", "tcp-http")


def _missing(reason):
    if os.environ.get("TRACEKIT_REQUIRE_PEERS"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared(relative=""):
    """Return a path in the shared captures and corpus. Call it inside a test or fixture."""
    if not (SHARED / relative).exists():
        _missing(f"needs ../shared/{relative}, which is not part of the repository")
    return SHARED / relative


def shared_files(pattern):
    """List shared files for `parametrize`, as relative paths to pass to `shared`.

    With no match, the pattern stands in, so that the test is skipped with a reason.
    """
    return sorted(str(path.relative_to(SHARED)) for path in SHARED.glob(pattern)) or [pattern]


def peer(program):
    """Return the path of an independent tool."""
    return shutil.which(program) or _missing(f"needs {program} on PATH")


def package(name):
    """Require a Python package from outside the `test` extra."""
    if importlib.util.find_spec(name) is None:
        _missing(f"needs the Python package {name}")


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
        _missing(f"needs root, to run {program}")
    result = subprocess.run([peer(program), *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        _missing(f"needs `{program} {' '.join(map(str, arguments))}` to work: {result.stderr}")
    return result.stdout
