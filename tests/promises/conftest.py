from contextlib import closing

import pytest

from sandbox.worlds import ObjectWorld
from tests.promises.outside import Mail, Outside, Web, serving
from tests.worlds.conftest import mongo_uri, postgres_url  # noqa: F401


@pytest.fixture
def outside(tmp_path):
    with serving(Web) as web, serving(Mail) as mail, closing(Outside(web, mail, tmp_path)) as found:
        yield found


@pytest.fixture
def bank():
    return ObjectWorld(lambda: {"funds": 100})
