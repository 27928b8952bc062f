import pytest

from tests import mongod
from tests.worlds.postgres import server


@pytest.fixture(scope="session")
def mongo_uri():
    """The URI of a real MongoDB."""
    if not mongod.installed():
        pytest.skip(mongod.MISSING)
    with mongod.running() as uri:
        yield uri


@pytest.fixture(params=["embedded", "real"])
def any_mongo_uri(request):
    """Runs a test twice: with no URI, for the embedded Mongo, and with a real server's."""
    return request.getfixturevalue("mongo_uri") if request.param == "real" else None


@pytest.fixture(scope="session")
def postgres_url():
    """The URL of a real PostgreSQL."""
    with server.running() as url:
        yield url
