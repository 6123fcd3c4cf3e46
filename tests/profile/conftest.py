from functools import cache

import pytest

from tests.support.environment import shared
from tracekit.pipeline.load import load_trace


@pytest.fixture(scope="session")
def capture_set():
    """Load a capture set once, with the workload's binaries, which the sample does without."""

    @cache
    def load(name):
        options = {} if name == "sample" else {"symfs": shared("captures/symfs")}
        return load_trace([shared(f"captures/{name}/captures")], options)

    return load
