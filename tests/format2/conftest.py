import shutil

import pytest

from tests.format1.app import echo
from tests.format2 import FILES, app
from tests.http.stub import Raw, Stub
from tests.worlds.postgres import server


@pytest.fixture
def old(tmp_path):
    """A copy of the frozen files."""
    return shutil.copytree(FILES, tmp_path / "old")


@pytest.fixture
def model():
    model = Stub(echo)
    yield model
    model.stop()


@pytest.fixture
def chat():
    chat = Stub(lambda request: Raw({}))
    yield chat
    chat.stop()


@pytest.fixture(scope="package")
def postgres_url():
    with server.running() as url:
        yield url


@pytest.fixture(scope="package", params=app.LEDGERS | app.ON_POSTGRES)
def kind(request):
    return request.param


@pytest.fixture(scope="package")
def ledger(kind, request):
    if kind in app.ON_POSTGRES:
        ledger = app.ON_POSTGRES[kind](request.getfixturevalue("postgres_url"))
    else:
        ledger = app.LEDGERS[kind]()
    with ledger.world:
        yield ledger
