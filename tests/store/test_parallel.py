import threading

import pytest

from tests.support.internals import patch
from tracekit.columns.parallel import consume_behind, made_ahead, ordered_map


@pytest.fixture(params=[1, 3], autouse=True)
def cores(request, monkeypatch):
    patch(monkeypatch, chunk_threads=lambda: request.param)


def failing_after(count):
    yield from range(count)
    raise OSError("no more")


@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_every_item_passes_through_in_order(count):
    consumed = []
    consume_behind(consumed.append, ordered_map(str, made_ahead(iter(range(count)))))
    assert consumed == [str(number) for number in range(count)]


def test_a_fault_in_making_items_follows_those_made_before_it():
    seen = []
    with pytest.raises(OSError, match="no more"):
        seen.extend(made_ahead(failing_after(5)))
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("faulty", [0, 5, 9])
def test_a_fault_in_consuming_reaches_the_caller(faulty):
    with pytest.raises(ZeroDivisionError):
        consume_behind(lambda number: 1 / (number - faulty), range(10))


def test_no_thread_consumes_after_a_fault_in_making_items():
    before = set(threading.enumerate())
    with pytest.raises(OSError, match="no more"):
        consume_behind(str, failing_after(5))
    assert set(threading.enumerate()) <= before


def test_items_are_made_only_one_ahead():
    items = iter(range(10))
    ahead = made_ahead(items)
    assert next(ahead) == 0
    ahead.close()
    assert next(items) <= 2
