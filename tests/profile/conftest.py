from functools import cache

import pytest

from tests.support.environment import shared
from tracekit.pipeline.load import load_trace


@pytest.fixture(scope="session")
def capture_set():
    """Load a capture set once, with the workload's binaries."""

    @cache
    def load(name):
        return load_trace(
            [shared(f"captures/{name}/captures")], {"symfs": shared("captures/symfs")}
        )

    return load
