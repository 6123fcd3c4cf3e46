"""The throughput counter accounts for every byte, at a resolution that suits the capture."""

import random

import numpy as np
import pytest

from tests.pcap.reading import column
from tests.support import pcaps
from tests.support.internals import patch


def counter(folder, microseconds):
    trace = pcaps.load(folder, pcaps.pcap(pcaps.record(pcaps.FRAME, time) for time in microseconds))
    assert set(column(trace, "track", "counters")) == {"test throughput (bit/s)"}
    times = np.array(column(trace, "raw_ts", "counters")) - pcaps.EPOCH * 10**9
    return times, np.array(column(trace, "value", "counters"))


def test_the_rate_returns_to_zero_when_idle(tmp_path):
    times, rates = counter(tmp_path, [4000, 12_000, 25_000, 1_000_000])
    bits = 8 * len(pcaps.FRAME)
    assert (times / 1e6).tolist() == [4, 20, 30, 1000, 1010]
    assert rates == pytest.approx([2 * bits / 0.016, bits / 0.01, 0, bits / 0.01, 0])


@pytest.mark.parametrize(("seconds", "width"), [(2, 0.01), (86_400, 10)])
def test_bins_sum_to_the_bytes_in_any_order_and_chunks(seconds, width, tmp_path, monkeypatch):
    generator = random.Random(seconds)
    shuffled = [generator.randrange(seconds * 10**6) for _ in range(15_000)]
    times, rates = counter(tmp_path, sorted(shuffled))
    assert (rates[:-1] * np.diff(times)).sum() / 8e9 == pytest.approx(15_000 * len(pcaps.FRAME))
    assert (times[0], rates[-1]) == (min(shuffled) * 1000, 0)
    assert np.diff(times).min() == width * 1e9
    patch(monkeypatch, pcap_chunk_bytes=50_000)
    np.testing.assert_array_equal(counter(tmp_path, shuffled), (times, rates))


def test_a_stray_time_does_not_coarsen_the_rest(tmp_path):
    times, _ = counter(tmp_path, [*range(0, 10**6, 1000), 10**15])
    assert np.median(np.diff(times)) == 10**7
