import pytest

from tests.http.stub import Stub


@pytest.fixture
def stub():
    server = Stub()
    yield server
    server.stop()
