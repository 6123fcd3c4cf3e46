import gc
import os

# BLAS threads spin while they wait. This must be set before NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

import tracekit
from tests.support.environment import NEEDS_SHARED, SAMPLES, SHARED

# Cached recordings hold millions of objects, which the default rate scans over and over.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """The sample as a store. Do not change it."""
    path = tmp_path_factory.mktemp("store") / "sample.tracekit"
    tracekit.load(SAMPLES).write(path)
    return path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With TRACEKIT_NO_SKIPS, a skip fails, unless it is for want of the whole of `../shared`."""
    report = yield
    is_excused = not SHARED.exists() and NEEDS_SHARED in str(report.longrepr)
    if report.skipped and os.environ.get("TRACEKIT_NO_SKIPS") and not is_excused:
        report.outcome, report.longrepr = "failed", f"may not skip: {report.longrepr}"
    return report


pytest_make_collect_report = pytest_runtest_makereport
