import pytest

from tests.cli.command import project  # noqa: F401
from tests.cli.model import model  # noqa: F401


@pytest.fixture(autouse=True)
def _in_a_project(project):  # noqa: F811
    """Every test here runs in a folder of its own."""
