"""Running the real command in a process of its own."""

import subprocess
import sys

TRACEKIT = (sys.executable, "-m", "tracekit")


def run_tracekit(*arguments, status=0, **options):
    """Run `tracekit`, check its exit status, and check that it showed no traceback."""
    result = subprocess.run([*TRACEKIT, *map(str, arguments)], capture_output=True, **options)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result
