"""The official MCP SDK's `Client` and `ClientSession`."""

from sandbox._adapters.mcp.client import wrap

__all__ = ["wrap"]
