import pytest

from tests.support.perfetto import open_browser


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened
