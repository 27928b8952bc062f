from tests.cli.model import model  # noqa: F401
