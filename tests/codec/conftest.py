import pytest

from tests.worlds.postgres import server


@pytest.fixture(scope="session")
def database():
    with server.running() as url:
        yield url
