import pytest

from tests import mongod, servers
from tests.worlds import services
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


@pytest.fixture(scope="session")
def redis_url():
    """The URL of an empty database on a real Redis."""
    pytest.importorskip("redis")
    with servers.redis() as port:
        yield f"redis://127.0.0.1:{port}/3"


@pytest.fixture(scope="session")
def moto_url():
    with services.moto() as url:
        yield url
