"""Under a framework that is too old, one line names the versions that work."""

import pytest
from typer.testing import CliRunner

from sandbox import Sandbox, SandboxError
from sandbox._cli import app

agents, mcp, pydantic_ai = map(pytest.importorskip, ["agents", "mcp", "pydantic_ai"])
langchain = pytest.importorskip("langchain_core.tools")


def ping() -> str:
    """Answer."""
    return "pong"


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (lambda: agents.function_tool(ping), r"openai-agents>=0\.\d+, .* has 0\.14"),
        (lambda: pydantic_ai.Tool(ping), r"pydantic-ai-slim>=2\.\d+, .* has 1\.107"),
        (lambda: langchain.tool(ping), r"langchain-core>=1\..* has 0\.3"),
        (lambda: mcp.ClientSession(None, None), r"mcp>=2\.\d+, .* has 1\.30"),
    ],
)
def test_wrap_names_the_versions(make, line):
    with Sandbox() as box, pytest.raises(SandboxError, match=line):
        box.wrap(make())


def test_the_proxy_names_the_versions():
    result = CliRunner().invoke(app, ["mcp", "--cassette", "a"])
    assert (result.exit_code, "mcp>=2." in result.stderr) == (2, True)
