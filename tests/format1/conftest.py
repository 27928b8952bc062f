import shutil

import pytest

from tests.format1 import FILES, app
from tests.http.stub import Stub


@pytest.fixture
def old(tmp_path):
    """A copy of the frozen files."""
    return shutil.copytree(FILES, tmp_path / "old")


@pytest.fixture
def stub():
    stub = Stub(app.echo)
    yield stub
    stub.stop()


@pytest.fixture(params=[None, "a-key-that-the-team-set-later"], ids=["no key", "a key"])
def any_key(request, monkeypatch):
    monkeypatch.delenv("TOOL_SANDBOX_KEY", raising=False)
    if request.param:
        monkeypatch.setenv("TOOL_SANDBOX_KEY", request.param)
