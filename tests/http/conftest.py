import itertools

import pytest

from tests.http.payments import Provider
from tests.http.stub import Stub


@pytest.fixture
def stub():
    server = Stub()
    yield server
    server.stop()


@pytest.fixture
def sampler(stub):
    """A model that never gives the same answer twice."""
    numbers = itertools.count(1)
    stub.answer = lambda request: f"answer {next(numbers)}"
    return stub


@pytest.fixture
def provider():
    pytest.importorskip("requests")
    server = Provider()
    yield server
    server.stop()
