import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of reference data, which is not part of the repository."""
    folder = os.environ.get("TOOL_SANDBOX_DATA")
    if not folder:
        pytest.skip("TOOL_SANDBOX_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture
def cassette(tmp_path):
    return tmp_path / "calls.jsonl"


@pytest.fixture(autouse=True)
def _no_mode_from_outside(monkeypatch):
    """`pytest --sandbox-mode=record` is for the examples' cassettes, not for these tests."""
    monkeypatch.delenv("TOOL_SANDBOX_MODE", raising=False)
    monkeypatch.setenv("TOOL_SANDBOX_KEY", "the key of these tests")
